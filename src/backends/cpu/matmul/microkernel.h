#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/cpu/epilogue.h"
#include "backends/cpu/matmul/prefetch.h"

// The microkernel, macrokernel and packing, as in BLIS, that matmuls and convolutions are built from.
// T is float, double, uint32_t or uint64_t, and strides are in elements.
namespace regraft::cpu {

template <class T>
struct MatrixOf {
  const T* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  MatrixOf from(int64_t row, int64_t column) const {
    return {data ? data + row * row_stride + column * column_stride : nullptr, row_stride, column_stride};
  }
};

/// A matrix cut into panels of `panel_width()` columns. The last panel can be read at its full width.
template <class T>
struct PanelsOf {
  const T* data;
  int64_t row_stride;
  int64_t panel_stride;
};

/// The floats in a vector of this processor.
int64_t float_lanes();

/// Two vectors: BLIS's NR.
template <class T = float>
int64_t panel_width() {
  return 2 * std::max<int64_t>(float_lanes() / int64_t{sizeof(T) / sizeof(float)}, 1);
}

/// The rows of the microkernel's tile. So many rows of a are a strip, which BLIS calls a micro-panel.
inline constexpr int64_t kMR = 6;

/// c[m, n] = start + a[m, k] b[k, n]
template <class T>
struct PanelMatmulOf {
  int64_t m;
  int64_t n;
  int64_t k;
  MatrixOf<T> a;
  PanelsOf<T> b;
  T* c;
  int64_t c_stride;
  /// Null for zeros. It may be `c` itself, or one row with a stride of 0.
  MatrixOf<T> start = {};
  /// If so, `a` comes from `pack_a_panels`, and only its address counts.
  bool is_a_packed = false;
  /// Only for floats. Its bias is ignored.
  EpilogueArgs epilogue = {};
};

using Matrix = MatrixOf<float>;
using Panels = PanelsOf<float>;
using PanelMatmul = PanelMatmulOf<float>;

/// On one thread, and fastest if `b` fits the second-level cache.
template <class T = float>
void macrokernel(const PanelMatmulOf<T>& matmul, const PrefetchRegion& next = {});

/// Copies b[k, n], one of whose strides is 1, to panels that lie one after the other. Pads the last with zeros.
template <class T>
PanelsOf<T> pack_panels(MatrixOf<T> b, int64_t k, int64_t n, T* packed);

/// Copies a[m, k], whose row stride is 1, so that each strip is read in the order it lies in.
template <class T>
void pack_a_panels(MatrixOf<T> a, int64_t m, int64_t k, T* packed);
/// A line of padding keeps the strips in different sets of the cache.
inline int64_t packed_a_size(int64_t m, int64_t k) { return divide_up(m, kMR) * (k * kMR + 16); }

}  // namespace regraft::cpu
