#include "backends/cpu/conv/depthwise_microkernel.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/conv/depthwise_microkernel.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/conv/sliding-inl.h"
#include "backends/cpu/epilogue-inl.h"

HWY_BEFORE_NAMESPACE();
namespace regraft::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kMostPixels = 6;

/// Sums the channels from `channel` on, in ever fewer and then narrower vectors.
template <int Pixels, int Vectors, size_t kCap = hn::MaxLanes(hn::ScalableTag<float>())>
HWY_INLINE void sum_channels(const DepthwiseSums& job, const PixelRun& run, int64_t channel) {
  const hn::CappedTag<float, kCap> d;
  using V = hn::Vec<decltype(d)>;
  constexpr int64_t kLanes = kCap;
  const Progression terms = run.terms;
  const implicit::Offsets step = run.pixels.step;
  const bool slides = terms.step.first == step.first;
  for (; channel + Vectors * kLanes <= job.channels; channel += Vectors * kLanes) {
    V sums[Pixels * Vectors];
    const auto for_each_sum = [&](const auto& body) HWY_ATTR {
#pragma GCC unroll 12
      for (int i = 0; i < Pixels * Vectors; ++i) body(sums[i], i % Pixels, i / Pixels * kLanes);
    };
    for_each_sum([&](V& sum, int64_t, int64_t) HWY_ATTR { sum = hn::Zero(d); });
    for (const implicit::Offsets& line : job.lines) {
      const float* a = job.a + channel + line.first + terms.start.first + run.pixels.start.first;
      const float* b = job.b + channel + line.second + terms.start.second;
      int64_t left = terms.count;
      for (; Pixels > 1 && slides && left >= 3; left -= 3, a += 3 * step.first, b += 3 * terms.step.second) {
#pragma GCC unroll 4
        for (int j = 0; j < Vectors; ++j) {
          add_sliding<Pixels>(
              sums + j * Pixels, [&](int i) HWY_ATTR { return hn::LoadU(d, a + i * step.first + j * kLanes); },
              [&](int k) HWY_ATTR { return hn::LoadU(d, b + k * terms.step.second + j * kLanes); });
        }
      }
      for (; left > 0; --left, a += terms.step.first, b += terms.step.second) {
        V factor;
        for_each_sum([&](V& sum, int64_t pixel, int64_t lane) HWY_ATTR {
          if (pixel == 0) factor = hn::LoadU(d, b + lane);
          sum = hn::MulAdd(hn::LoadU(d, a + pixel * step.first + lane), factor, sum);
        });
      }
    }
    if (const float* bias = job.epilogue.bias)
      for_each_sum([&](V& sum, int64_t, int64_t lane)
                       HWY_ATTR { sum = hn::Add(sum, hn::LoadU(d, bias + channel + lane)); });
    const auto for_each_place = [&, first = run.pixels.start.second + channel](const auto& body) HWY_ATTR {
      for_each_sum([&](V& sum, int64_t pixel, int64_t lane)
                       HWY_ATTR { body(sum, first + pixel * step.second + lane); });
    };
    apply_epilogue_to_all(d, job.epilogue, for_each_place);
    for_each_place([d, result = job.result](V& sum, int64_t at) HWY_ATTR { hn::StoreU(sum, d, result + at); });
  }
  if (channel == job.channels) return;
  if constexpr (Vectors > 1) {
    sum_channels<Pixels, Vectors / 2, kCap>(job, run, channel);
  } else if constexpr (kCap > 1) {
    sum_channels<Pixels, 1, (kCap > 4 ? kCap / 2 : 1)>(job, run, channel);
  }
}

template <int Pixels>
HWY_NOINLINE HWY_FLATTEN void sum_pixels(const DepthwiseSums& job, const PixelRun& run) {
  // Enough sums to hide their latency, and whole cache lines.
  sum_channels<Pixels, (Pixels == 1 ? 8 : Pixels <= 3 ? 4 : 2)>(job, run, 0);
}

void sum_run(const DepthwiseSums& job, PixelRun run) {
  constexpr decltype(&sum_pixels<1>) kByPixels[] = {sum_pixels<1>, sum_pixels<2>, sum_pixels<3>,
                                                    sum_pixels<4>, sum_pixels<5>, sum_pixels<kMostPixels>};
  const Progression all = run.pixels;
  for (auto& [left, start, step] = run.pixels; left > 0;) {
    const int64_t count = left > kMostPixels && left < 2 * kMostPixels ? left / 2 : std::min(left, kMostPixels);
    kByPixels[count - 1](job, run);
    left -= count;
    start = {start.first + count * step.first, start.second + count * step.second};
  }
  job.epilogue.activate(job.result + all.start.second, all.count * job.channels);
}

}  // namespace
}  // namespace regraft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace regraft::cpu {

HWY_EXPORT(sum_run);

void sum_depthwise(const DepthwiseSums& sums, const PixelRun& run) { HWY_DYNAMIC_DISPATCH(sum_run)(sums, run); }

}  // namespace regraft::cpu
#endif
