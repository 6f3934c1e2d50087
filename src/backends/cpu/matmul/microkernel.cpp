#include "backends/cpu/matmul/microkernel.h"

#include <algorithm>
#include <cstring>
#include <tuple>

#include "array/index_math.h"
#include "backends/cpu/movement/strided.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/matmul/microkernel.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/matmul/microkernel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace regraft::cpu::HWY_NAMESPACE {
namespace {

/// One panel, from a matrix whose columns lie in order.
template <class T>
void transpose_panel(MatrixOf<T> b, int64_t k, int64_t n, T* panel) {
  constexpr int64_t kWidth = 2 * kLanesOf<T>;
  if constexpr (sizeof(T) == 4) {
    // Few columns at a time, since they may all lie in one set of the cache.
    constexpr int64_t kColumns = std::max<int64_t>(kLanesOf<T>, 8);
    constexpr int64_t kRows = 128;
    const TileFunction transpose = transposing_tile();
    for (int64_t row = 0; row < k; row += kRows) {
      for (int64_t column = 0; column < n; column += kColumns) {
        transpose(b.from(row, column).data, panel + row * kWidth + column, {std::min(kRows, k - row), 1, kWidth},
                  {std::min(kColumns, n - column), b.column_stride, 1});
      }
    }
  } else {
    const int64_t stride = b.column_stride;
    const int64_t paired_k = k / 2 * 2;
    const int64_t paired_n = n / 2 * 2;
    // A line of each column at a time, in squares of two, which the compiler turns into shuffles.
    constexpr int64_t kLine = 8;
    for (int64_t first = 0; first < paired_k; first += kLine) {
      for (int64_t column = 0; column < paired_n; column += 2) {
        for (int64_t row = first; row < std::min(first + kLine, paired_k); row += 2) {
          const T* from = b.data + column * stride + row;
          const T square[] = {from[0], from[stride], from[1], from[stride + 1]};
          std::memcpy(panel + row * kWidth + column, square, 2 * sizeof(T));
          std::memcpy(panel + (row + 1) * kWidth + column, square + 2, 2 * sizeof(T));
        }
      }
    }
    for (int64_t row = 0; row < k; ++row) {
      for (int64_t column = row < paired_k ? paired_n : 0; column < n; ++column)
        panel[row * kWidth + column] = b.data[column * stride + row];
    }
  }
}

template <class T>
void pack(MatrixOf<T> b, int64_t k, int64_t n, T* packed) {
  constexpr hn::ScalableTag<T> kTag;
  constexpr int64_t kLanes = kLanesOf<T>;
  constexpr int64_t kWidth = 2 * kLanes;
  const int64_t whole = n / kWidth * kWidth;
  if (whole < n) std::fill_n(packed + whole * k, k * kWidth, T{});
  if (b.column_stride != 1) {
    for (int64_t column = 0; column < n; column += kWidth)
      transpose_panel(b.from(0, column), k, std::min(kWidth, n - column), packed + column * k);
    return;
  }
  for (int64_t row = 0; row < k; ++row) {
    const T* from = b.from(row, 0).data;
    T* to = packed + row * kWidth;
    for (int64_t column = 0; column < whole; column += kWidth) {
      hn::StoreU(hn::LoadU(kTag, from + column), kTag, to + column * k);
      hn::StoreU(hn::LoadU(kTag, from + column + kLanes), kTag, to + column * k + kLanes);
    }
    if (whole < n) std::copy(from + whole, from + n, to + whole * k);
  }
}

#if HWY_TARGET == HWY_AVX2
// AVX2 has no product of 64 bits, and its three of 32 take more registers than a tile leaves. So the sums are made in
// two passes: of the products of the low halves, and of those of a low and a high one, which are worth 2^32.
constexpr hn::ScalableTag<uint32_t> kHalves;

struct LowHalvesStep {
  using V = VectorOf<uint64_t>;
  static HWY_INLINE V multiply_add(V a, V b, V sum) {
    return hn::Add(hn::MulEven(hn::BitCast(kHalves, a), hn::BitCast(kHalves, b)), sum);
  }
};

struct CrossedHalvesStep {
  using V = VectorOf<uint64_t>;
  static HWY_INLINE V multiply_add(V a, V b, V sum) {
    const auto crossed = hn::Mul(hn::BitCast(kHalves, a), hn::Shuffle2301(hn::BitCast(kHalves, b)));
    return hn::BitCast(hn::DFromV<V>(), hn::Add(crossed, hn::BitCast(kHalves, sum)));
  }
  static HWY_INLINE V finish(V sum) { return hn::ShiftLeft<32>(hn::Add(sum, hn::ShiftRight<32>(sum))); }
};

void multiply_int64(const PanelMatmulOf<uint64_t>& matmul, const PrefetchRegion& next) {
  multiply_panels<LowHalvesStep>(matmul, {});
  PanelMatmulOf<uint64_t> rest = matmul;
  rest.start = {matmul.c, matmul.c_stride};
  multiply_panels<CrossedHalvesStep>(rest, next);
}
#else
void multiply_int64(const PanelMatmulOf<uint64_t>& matmul, const PrefetchRegion& next) {
  multiply_panels<PlainStep>(matmul, next);
}
#endif

// Highway exports no templates, so these give all instances, to be picked by their type.

auto multipliers() {
  return std::tuple(&multiply_panels<PlainStep, float>, &multiply_panels<PlainStep, double>,
                    &multiply_panels<PlainStep, uint32_t>, &multiply_int64);
}

auto packers() { return std::tuple(&pack<float>, &pack<double>, &pack<uint32_t>, &pack<uint64_t>); }

int64_t lanes() { return kLanesOf<float>; }

}  // namespace
}  // namespace regraft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace regraft::cpu {

HWY_EXPORT(multipliers);
HWY_EXPORT(packers);
HWY_EXPORT(lanes);

int64_t float_lanes() { return HWY_DYNAMIC_DISPATCH(lanes)(); }

template <class T>
void macrokernel(const PanelMatmulOf<T>& matmul, const PrefetchRegion& next) {
  std::get<decltype(&macrokernel<T>)>(HWY_DYNAMIC_DISPATCH(multipliers)())(matmul, next);
}

template <class T>
PanelsOf<T> pack_panels(MatrixOf<T> b, int64_t k, int64_t n, T* packed) {
  std::get<void (*)(MatrixOf<T>, int64_t, int64_t, T*)>(HWY_DYNAMIC_DISPATCH(packers)())(b, k, n, packed);
  const int64_t width = panel_width<T>();
  return {packed, width, k * width};
}

template <class T>
void pack_a_panels(MatrixOf<T> a, int64_t m, int64_t k, T* packed) {
  constexpr int64_t kTogether = 8;
  const int64_t pitch = packed_a_size(1, k);
  for (int64_t first = 0; first < k; first += kTogether) {
    const int64_t end = std::min(k, first + kTogether);
    T* strip = packed;
    for (int64_t row = 0; row < m; row += kMR, strip += pitch) {
      for (int64_t k0 = first; k0 < end; ++k0) {
        if (row + kMR <= m) {
          std::memcpy(strip + k0 * kMR, a.from(row, k0).data, sizeof(T) * kMR);
        } else {
          std::copy_n(a.from(row, k0).data, m - row, strip + k0 * kMR);
        }
      }
    }
  }
}

#define REGRAFT_INSTANTIATE(T)                                                            \
  template void macrokernel(const PanelMatmulOf<T>&, const PrefetchRegion&);              \
  template PanelsOf<T> pack_panels(MatrixOf<T>, int64_t, int64_t, std::add_pointer_t<T>); \
  template void pack_a_panels(MatrixOf<T>, int64_t, int64_t, std::add_pointer_t<T>)
REGRAFT_INSTANTIATE(float);
REGRAFT_INSTANTIATE(double);
REGRAFT_INSTANTIATE(uint32_t);
REGRAFT_INSTANTIATE(uint64_t);

}  // namespace regraft::cpu
#endif
