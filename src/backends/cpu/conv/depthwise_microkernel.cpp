#include "backends/cpu/conv/depthwise_microkernel.h"

#include <algorithm>
#include <array>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/conv/depthwise_microkernel.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/conv/epilogue-inl.h"

HWY_BEFORE_NAMESPACE();
namespace regraft::cpu::HWY_NAMESPACE {
namespace {

using Fetchers = std::array<Prefetcher, 2>;

/// Sums as many whole groups of `Vectors` vectors as there are from `channel` on, and returns where they end.
template <int Pixels, int Vectors, size_t kCap = 16>
HWY_NOINLINE int64_t sum_groups(const DepthwiseRow& job, const PixelRun& run, int64_t channel, Fetchers& next) {
  const hn::CappedTag<float, kCap> d;
  constexpr int64_t kLanes = hn::MaxLanes(decltype(d)());
  const EpilogueArgs epilogue = job.epilogue;
  const int64_t a_step = run.a_step;
  const int64_t step = run.step;
  for (; channel + Vectors * kLanes <= job.channels; channel += Vectors * kLanes) {
    for (Prefetcher& each : next) each.fetch_some();
    hn::Vec<decltype(d)> sums[Pixels][Vectors];
    const auto for_each_sum = [&](const auto& body) HWY_ATTR __attribute__((always_inline)) {
#pragma GCC unroll 12
      for (int i = 0; i < Pixels * Vectors; ++i) body(sums[i % Pixels][i / Pixels], i % Pixels, i / Pixels * kLanes);
    };
    for_each_sum([](auto& sum, int64_t, int64_t) HWY_ATTR { sum = hn::Zero(decltype(d)()); });
    for (const Term& row : job.rows) {
      for (const Term& column : run.terms) {
        const float* a = job.a + channel + row.a + column.a;
        const float* b = job.b + channel + row.b + column.b;
        for_each_sum([&](auto& sum, int64_t pixel, int64_t lane) HWY_ATTR {
          sum = hn::MulAdd(hn::LoadU(d, a + pixel * a_step + lane), hn::LoadU(d, b + lane), sum);
        });
      }
    }
    if (epilogue.bias) {
      for_each_sum([&](auto& sum, int64_t, int64_t lane)
                       HWY_ATTR { sum = hn::Add(sum, hn::LoadU(d, epilogue.bias + channel + lane)); });
    }
    const int64_t offset = run.offset + channel;
    if (epilogue.is_needed()) {
      for_each_sum([&](auto& sum, int64_t pixel, int64_t lane)
                       HWY_ATTR { sum = apply_epilogue(d, sum, epilogue, offset + pixel * step + lane); });
    }
    float* const result = job.result + offset;
    for_each_sum([&](auto& sum, int64_t pixel, int64_t lane)
                     HWY_ATTR { hn::StoreU(sum, d, result + pixel * step + lane); });
  }
  return channel;
}

template <int Pixels>
void sum_run(const DepthwiseRow& job, const PixelRun& run, Fetchers& next) {
  // Enough sums to hide their latency, and whole cache lines.
  constexpr int kVectors = Pixels == 1 ? 8 : Pixels <= 3 ? 4 : 2;
  int64_t done = sum_groups<Pixels, kVectors>(job, run, 0, next);
  if (done < job.channels) done = sum_groups<Pixels, 1, 8>(job, run, done, next);
  if (done < job.channels) sum_groups<Pixels, 1, 1>(job, run, done, next);
}

void sum_all(const DepthwiseRow& job) {
  constexpr decltype(&sum_run<1>) kByPixels[] = {sum_run<1>, sum_run<2>, sum_run<3>,
                                                 sum_run<4>, sum_run<5>, sum_run<PixelRun::kLongest>};
  const int64_t calls =
      std::ssize(job.runs) * std::max<int64_t>(job.channels / hn::Lanes(hn::CappedTag<float, 16>()) / 2, 1);
  Fetchers next{Prefetcher(job.next_a, calls), Prefetcher(job.next_result, calls)};
  for (const PixelRun& run : job.runs) kByPixels[run.count - 1](job, run, next);
}

}  // namespace
}  // namespace regraft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace regraft::cpu {

HWY_EXPORT(sum_all);

void depthwise_row(const DepthwiseRow& sums) { HWY_DYNAMIC_DISPATCH(sum_all)(sums); }

}  // namespace regraft::cpu
#endif
