// Highway includes this once for each instruction set, so the guard toggles.
#if defined(REGRAFT_CPU_MICROKERNEL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef REGRAFT_CPU_MICROKERNEL_INL_H
#undef REGRAFT_CPU_MICROKERNEL_INL_H
#else
#define REGRAFT_CPU_MICROKERNEL_INL_H
#endif

#include <algorithm>
#include <type_traits>

#include "array/index_math.h"
#include "backends/cpu/epilogue-inl.h"
#include "backends/cpu/matmul/microkernel.h"
#include "backends/cpu/matmul/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace regraft::cpu::HWY_NAMESPACE {

/// Where the sums of a tile go.
template <class T>
struct Destination {
  T* c;
  int64_t stride;
  MatrixOf<T> start = {};
  EpilogueArgs epilogue = {};

  Destination from(int64_t row, int64_t column) const {
    return {c + row * stride + column, stride, start.from(row, column), epilogue.from(row * stride + column)};
  }
  void move_down(int64_t rows) {
    c += rows * stride;
    if (start.data) start.data += rows * start.row_stride;
    epilogue.advance(rows * stride);
  }
};

/// Stores a row of sums that does not fill its vectors, in ever narrower ones.
template <size_t kCap = 8, class T>
void store_ragged(const T* sums, int64_t count, const Destination<T>& to) {
  const hn::CappedTag<T, kCap> d;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    const auto start = to.start.data ? hn::LoadU(d, to.start.data + i) : hn::Zero(d);
    auto results = hn::Add(hn::LoadU(d, sums + i), start);
    if constexpr (std::is_same_v<T, float>) results = apply_epilogue(d, results, to.epilogue, i);
    hn::StoreU(results, d, to.c + i);
  }
  if constexpr (kCap > 1) {
    if (i < count) store_ragged<1>(sums + i, count - i, to.from(0, i));
  }
}

/// Up to kMR rows of a matmul.
template <class T>
struct Strip {
  int64_t depth;
  int64_t columns;
  MatrixOf<T> a;
  PanelsOf<T> b;
  Destination<T> to;
};

/// Half a panel of a strip, one or two, summed in registers.
template <class Step, int Rows, int Vectors, class T>
HWY_INLINE void microkernel(const Strip<T>& strip, const T* b, const Destination<T>& to, int64_t column) {
  constexpr hn::ScalableTag<T> kTag;
  constexpr int64_t kLanes = kLanesOf<T>;
  VectorOf<T> sums[Rows][Vectors];
  const auto for_each_sum = [&](const auto& body) HWY_ATTR __attribute__((always_inline)) {
#pragma GCC unroll 24
    for (int i = 0; i < Rows * Vectors; ++i) body(sums[i / Vectors][i % Vectors], i / Vectors, i % Vectors * kLanes);
  };
  for_each_sum([&](auto& sum, int64_t, int64_t) HWY_ATTR { sum = hn::Zero(kTag); });
  const auto [first, row_stride, column_stride] = strip.a;
  const int64_t b_stride = strip.b.row_stride;
  const int64_t panel_stride = strip.b.panel_stride;
  const T* upper = first;
  const T* lower = first + (Rows > 3 ? 3 * row_stride : 0);
#pragma GCC unroll 2
  for (int64_t k = strip.depth; k > 0; --k, upper += column_stride, lower += column_stride, b += b_stride) {
    VectorOf<T> terms[Vectors];
#pragma GCC unroll 4
    for (int i = 0; i < Vectors; ++i) terms[i] = hn::LoadU(kTag, b + i / 2 * panel_stride + i % 2 * kLanes);
#pragma GCC unroll 6
    for (int row = 0; row < Rows; ++row) {
      // Named, since under UBSan g++ 12 miscompiles a subscript of a conditional.
      const T* const rows = row < 3 ? upper : lower;
      const auto factor = hn::Set(kTag, rows[row % 3 * row_stride]);
#pragma GCC unroll 4
      for (int i = 0; i < Vectors; ++i) sums[row][i] = Step::multiply_add(factor, terms[i], sums[row][i]);
    }
  }
  if constexpr (requires { Step::finish(sums[0][0]); })
    for_each_sum([&](auto& sum, int64_t, int64_t) HWY_ATTR { sum = Step::finish(sum); });
  const int64_t stride = to.stride;
  if (const T* start = to.start.data) {
    for_each_sum([&](auto& sum, int64_t row, int64_t lane) HWY_ATTR {
      sum = hn::Add(sum, hn::LoadU(kTag, start + column + row * to.start.row_stride + lane));
    });
  }
  if constexpr (std::is_same_v<T, float>) {
    if (to.epilogue.is_needed()) {
      for_each_sum([&](auto& sum, int64_t row, int64_t lane)
                       HWY_ATTR { sum = apply_epilogue(kTag, sum, to.epilogue, column + row * stride + lane); });
    }
  }
  T* const c = to.c + column;
  for_each_sum([&](auto& sum, int64_t row, int64_t lane) HWY_ATTR { hn::StoreU(sum, kTag, c + row * stride + lane); });
}

/// The columns after the last whole panel.
template <class Step, int Rows, class T>
HWY_NOINLINE void multiply_rest(const Strip<T>& strip, const T* b, int64_t column) {
  constexpr int64_t kLanes = kLanesOf<T>;
  constexpr int64_t kWidth = 2 * kLanes;
  const int64_t width = strip.columns - column;
  T sums[Rows][kWidth];
  const bool is_ragged = width != kLanes;
  const Destination<T> to = is_ragged ? Destination<T>{sums[0], kWidth} : strip.to.from(0, column);
  width > kLanes ? microkernel<Step, Rows, 2>(strip, b, to, 0) : microkernel<Step, Rows, 1>(strip, b, to, 0);
  for (int row = 0; is_ragged && row < Rows; ++row) store_ragged(sums[row], width, strip.to.from(row, column));
}

template <class Step, int Rows, class T>
HWY_NOINLINE void multiply_strip(const Strip<T>& strip, Prefetcher& next_block, Prefetcher& next_strip) {
  constexpr int64_t kWidth = 2 * kLanesOf<T>;
  const Destination<T>& to = strip.to;
  const T* source = to.start.row_stride == to.stride && to.start.data != to.c ? to.start.data : nullptr;
  if constexpr (std::is_same_v<T, float>) {
    for (const float* each : {to.epilogue.addend, to.epilogue.relu_mask}) source = each ? each : source;
  }
  const T* b = strip.b.data;
  const auto fetch = [&](int64_t column) HWY_ATTR __attribute__((always_inline)) {
    next_block.fetch_some();
    next_strip.fetch_some();
    // The tile below this one.
    for (int64_t line = column; line < column + kWidth; line += 64 / sizeof(T)) {
      for (int64_t row = Rows; row < Rows + kMR; ++row) __builtin_prefetch(to.c + row * to.stride + line, 1);
      for (int64_t row = Rows; source && row < Rows + kMR; ++row) __builtin_prefetch(source + row * to.stride + line);
    }
  };
  int64_t column = 0;
  // AVX-512 has the registers for two panels.
  if constexpr (kLanesOf<float> == 16) {
    for (; column + 2 * kWidth <= strip.columns; column += 2 * kWidth, b += 2 * strip.b.panel_stride) {
      fetch(column);
      fetch(column + kWidth);
      microkernel<Step, Rows, 4>(strip, b, to, column);
    }
  }
  for (; column < strip.columns; column += kWidth, b += strip.b.panel_stride) {
    fetch(column);
    if (column + kWidth > strip.columns) return multiply_rest<Step, Rows>(strip, b, column);
    microkernel<Step, Rows, 2>(strip, b, to, column);
  }
}

/// The macrokernel. `Step::multiply_add(a, b, sum)` is its arithmetic, on vectors of T. It may have a `finish(sum)`.
template <class Step, class T>
void multiply_panels(const PanelMatmulOf<T>& matmul, const PrefetchRegion& next) {
  constexpr decltype(&multiply_strip<Step, 1, T>) kByRows[] = {multiply_strip<Step, 1>, multiply_strip<Step, 2>,
                                                               multiply_strip<Step, 3>, multiply_strip<Step, 4>,
                                                               multiply_strip<Step, 5>, multiply_strip<Step, kMR>};
  const auto& [m, n, k, a, b, c, c_stride, start, is_a_packed, epilogue] = matmul;
  const int64_t panels = divide_up(n, 2 * kLanesOf<T>);
  Prefetcher next_block(next, divide_up(m, kMR) * panels);
  PrefetchRegion following;
  if (next.data && is_a_packed) following = {a.data, 1, k * kMR};
  // The processor foresees short rows that follow each other in memory.
  if (next.data && !is_a_packed && a.column_stride == 1 && a.row_stride >= 64)
    following = {a.data, kMR, k, a.row_stride};
  Prefetcher next_strip(following, panels);
  const auto strip_at = [&](int64_t row) {
    return matmul.is_a_packed ? MatrixOf<T>{matmul.a.data + packed_a_size(row, matmul.k), 1, kMR}
                              : matmul.a.from(row, 0);
  };
  // Only its addresses change, since copying it would wait for the stores of the strip before.
  Strip<T> strip{k, n, strip_at(0), b, {c, c_stride, start, epilogue}};
  for (int64_t row = 0, rows = 0; row < m; row += rows) {
    // A short strip cannot hide the latency of its sums, so the last few share the shortfall.
    const int64_t left = m - row;
    rows = is_a_packed || left >= kMR * kMR ? std::min(left, kMR) : divide_up(left, divide_up(left, kMR));
    const T* const below = strip_at(row + rows).data;
    next_strip.restart_at(below);
    kByRows[rows - 1](strip, next_block, next_strip);
    if constexpr (std::is_same_v<T, float>) {
      const int64_t together = c_stride == n ? rows : 1;
      for (int64_t i = 0; epilogue.activation && i < rows; i += together)
        epilogue.activate(strip.to.c + i * c_stride, together * n);
    }
    strip.a.data = below;
    strip.to.move_down(rows);
  }
}

}  // namespace regraft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
