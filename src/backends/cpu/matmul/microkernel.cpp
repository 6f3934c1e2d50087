#include "backends/cpu/matmul/microkernel.h"

#include <algorithm>
#include <cstring>

#include "array/index_math.h"
#include "backends/cpu/movement/strided.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/matmul/microkernel.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/conv/epilogue-inl.h"

HWY_BEFORE_NAMESPACE();
namespace regraft::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::ScalableTag<float> kTag;
constexpr int64_t kLanes = hn::MaxLanes(kTag);
constexpr int64_t kWidth = 2 * kLanes;

/// Where the sums of a tile go.
struct Destination {
  float* c;
  int64_t stride;
  Matrix start = {};
  EpilogueArgs epilogue = {};

  Destination from(int64_t row, int64_t column) const {
    return {c + row * stride + column, stride, start.from(row, column), epilogue.from(row * stride + column)};
  }
};

/// Stores a row of sums that does not fill its vectors, in ever narrower ones.
template <size_t kCap = 8>
void store_ragged(const float* sums, int64_t count, const Destination& to) {
  const hn::CappedTag<float, kCap> d;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    const auto start = to.start.data ? hn::LoadU(d, to.start.data + i) : hn::Zero(d);
    hn::StoreU(apply_epilogue(d, hn::Add(hn::LoadU(d, sums + i), start), to.epilogue, i), d, to.c + i);
  }
  if constexpr (kCap > 1) {
    if (i < count) store_ragged<1>(sums + i, count - i, to.from(0, i));
  }
}

/// Up to kMR rows of a matmul.
struct Strip {
  int64_t depth;
  int64_t columns;
  Matrix a;
  Panels b;
  Destination to;
};

/// Half a panel of a strip, one or two, summed in registers.
template <int Rows, int Vectors>
HWY_INLINE void microkernel(const Strip& strip, const float* b, const Destination& to, int64_t column) {
  hn::Vec<decltype(kTag)> sums[Rows][Vectors];
  const auto for_each_sum = [&](const auto& body) HWY_ATTR __attribute__((always_inline)) {
#pragma GCC unroll 24
    for (int i = 0; i < Rows * Vectors; ++i) body(sums[i / Vectors][i % Vectors], i / Vectors, i % Vectors * kLanes);
  };
  for_each_sum([](auto& sum, int64_t, int64_t) HWY_ATTR { sum = hn::Zero(kTag); });
  const auto [first, row_stride, column_stride] = strip.a;
  const int64_t b_stride = strip.b.row_stride;
  const int64_t panel_stride = strip.b.panel_stride;
  const float* upper = first;
  const float* lower = first + (Rows > 3 ? 3 * row_stride : 0);
#pragma GCC unroll 2
  for (int64_t k = strip.depth; k > 0; --k, upper += column_stride, lower += column_stride, b += b_stride) {
    hn::Vec<decltype(kTag)> terms[Vectors];
#pragma GCC unroll 4
    for (int i = 0; i < Vectors; ++i) terms[i] = hn::LoadU(kTag, b + i / 2 * panel_stride + i % 2 * kLanes);
#pragma GCC unroll 6
    for (int row = 0; row < Rows; ++row) {
      // Named, since under UBSan g++ 12 miscompiles a subscript of a conditional.
      const float* const rows = row < 3 ? upper : lower;
      const auto factor = hn::Set(kTag, rows[row % 3 * row_stride]);
#pragma GCC unroll 4
      for (int i = 0; i < Vectors; ++i) sums[row][i] = hn::MulAdd(factor, terms[i], sums[row][i]);
    }
  }
  const int64_t stride = to.stride;
  if (const float* start = to.start.data) {
    for_each_sum([&](auto& sum, int64_t row, int64_t lane) HWY_ATTR {
      sum = hn::Add(sum, hn::LoadU(kTag, start + column + row * to.start.row_stride + lane));
    });
  }
  if (to.epilogue.is_needed()) {
    for_each_sum([&](auto& sum, int64_t row, int64_t lane)
                     HWY_ATTR { sum = apply_epilogue(kTag, sum, to.epilogue, column + row * stride + lane); });
  }
  float* const c = to.c + column;
  for_each_sum([&](auto& sum, int64_t row, int64_t lane) HWY_ATTR { hn::StoreU(sum, kTag, c + row * stride + lane); });
}

/// The columns after the last whole panel.
template <int Rows>
HWY_NOINLINE void multiply_rest(const Strip& strip, const float* b, int64_t column) {
  const int64_t width = strip.columns - column;
  float sums[Rows][kWidth];
  const bool is_ragged = width != kLanes;
  const Destination to = is_ragged ? Destination{sums[0], kWidth} : strip.to.from(0, column);
  width > kLanes ? microkernel<Rows, 2>(strip, b, to, 0) : microkernel<Rows, 1>(strip, b, to, 0);
  for (int row = 0; is_ragged && row < Rows; ++row) store_ragged(sums[row], width, strip.to.from(row, column));
}

template <int Rows>
HWY_NOINLINE void multiply_strip(const Strip& strip, Prefetcher& next_block, Prefetcher& next_strip) {
  const Destination& to = strip.to;
  const float* const sources[] = {to.start.row_stride == to.stride && to.start.data != to.c ? to.start.data : nullptr,
                                  to.epilogue.addend, to.epilogue.relu_mask};
  const float* source = nullptr;
  for (const float* each : sources) source = each ? each : source;
  const float* b = strip.b.data;
  const auto fetch = [&](int64_t column) HWY_ATTR __attribute__((always_inline)) {
    next_block.fetch_some();
    next_strip.fetch_some();
    // The tile below this one.
    for (int64_t row = Rows; row < Rows + kMR; ++row) __builtin_prefetch(to.c + row * to.stride + column, 1);
    if (source) {
      for (int64_t row = Rows; row < Rows + kMR; ++row) __builtin_prefetch(source + row * to.stride + column);
    }
  };
  int64_t column = 0;
  // AVX-512 has the registers for two panels.
  if constexpr (kLanes == 16) {
    for (; column + 2 * kWidth <= strip.columns; column += 2 * kWidth, b += 2 * strip.b.panel_stride) {
      fetch(column);
      fetch(column + kWidth);
      microkernel<Rows, 4>(strip, b, to, column);
    }
  }
  for (; column < strip.columns; column += kWidth, b += strip.b.panel_stride) {
    fetch(column);
    if (column + kWidth > strip.columns) return multiply_rest<Rows>(strip, b, column);
    microkernel<Rows, 2>(strip, b, to, column);
  }
}

void multiply(const PanelMatmul& matmul, const PrefetchRegion& next) {
  constexpr decltype(&multiply_strip<1>) kByRows[] = {multiply_strip<1>, multiply_strip<2>, multiply_strip<3>,
                                                      multiply_strip<4>, multiply_strip<5>, multiply_strip<kMR>};
  const auto& [m, n, k, a, b, c, c_stride, start, is_a_packed, epilogue] = matmul;
  const Destination result{c, c_stride, start, epilogue};
  const int64_t panels = divide_up(n, kWidth);
  Prefetcher next_block(next, divide_up(m, kMR) * panels);
  PrefetchRegion following;
  if (next.data && is_a_packed) following = {a.data, 1, k * kMR};
  // The processor foresees rows that follow each other in memory.
  if (next.data && !is_a_packed && a.column_stride == 1 && a.row_stride > 256)
    following = {a.data, kMR, k, a.row_stride};
  Prefetcher next_strip(following, panels);
  const auto strip_at = [&](int64_t row) {
    return matmul.is_a_packed ? Matrix{matmul.a.data + packed_a_size(row, matmul.k), 1, kMR} : matmul.a.from(row, 0);
  };
  for (int64_t row = 0, rows = 0; row < m; row += rows) {
    // A short strip cannot hide the latency of its sums, so the last few share the shortfall.
    const int64_t left = m - row;
    rows = is_a_packed ? std::min(left, kMR) : divide_up(left, divide_up(left, kMR));
    next_strip.restart_at(strip_at(row + rows).data);
    kByRows[rows - 1]({k, n, strip_at(row), b, result.from(row, 0)}, next_block, next_strip);
  }
}

void pack(Matrix b, int64_t k, int64_t n, float* packed) {
  const int64_t whole = n / kWidth * kWidth;
  if (whole < n) std::fill_n(packed + whole * k, k * kWidth, 0.0F);
  if (b.column_stride != 1) {
    const TileFunction transpose = transposing_tile();
    for (int64_t column = 0; column < n; column += kWidth) {
      transpose(b.from(0, column).data, packed + column * k, {k, 1, kWidth},
                {std::min(kWidth, n - column), b.column_stride, 1});
    }
    return;
  }
  for (int64_t row = 0; row < k; ++row) {
    const float* from = b.from(row, 0).data;
    float* to = packed + row * kWidth;
    for (int64_t column = 0; column < whole; column += kWidth) {
      hn::StoreU(hn::LoadU(kTag, from + column), kTag, to + column * k);
      hn::StoreU(hn::LoadU(kTag, from + column + kLanes), kTag, to + column * k + kLanes);
    }
    if (whole < n) std::copy(from + whole, from + n, to + whole * k);
  }
}

int64_t width() { return kWidth; }

}  // namespace
}  // namespace regraft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace regraft::cpu {

HWY_EXPORT(multiply);
HWY_EXPORT(pack);
HWY_EXPORT(width);

int64_t panel_width() { return HWY_DYNAMIC_DISPATCH(width)(); }

void macrokernel(const PanelMatmul& matmul, const PrefetchRegion& next) {
  HWY_DYNAMIC_DISPATCH(multiply)(matmul, next);
}

// A line of padding keeps the strips in different sets of the cache.
int64_t packed_a_size(int64_t m, int64_t k) { return divide_up(m, kMR) * (k * kMR + 16); }

void pack_a_panels(Matrix a, int64_t m, int64_t k, float* packed) {
  constexpr int64_t kTogether = 8;
  const int64_t pitch = packed_a_size(1, k);
  for (int64_t first = 0; first < k; first += kTogether) {
    const int64_t end = std::min(k, first + kTogether);
    float* strip = packed;
    for (int64_t row = 0; row < m; row += kMR, strip += pitch) {
      for (int64_t k0 = first; k0 < end; ++k0) {
        if (row + kMR <= m) {
          std::memcpy(strip + k0 * kMR, a.from(row, k0).data, sizeof(float) * kMR);
        } else {
          std::copy_n(a.from(row, k0).data, m - row, strip + k0 * kMR);
        }
      }
    }
  }
}

Panels pack_panels(Matrix b, int64_t k, int64_t n, float* packed) {
  HWY_DYNAMIC_DISPATCH(pack)(b, k, n, packed);
  return {packed, panel_width(), k * panel_width()};
}

}  // namespace regraft::cpu
#endif
