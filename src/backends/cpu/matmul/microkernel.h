#pragma once

#include <cstdint>

#include "backends/cpu/conv/epilogue.h"
#include "backends/cpu/matmul/prefetch.h"

// The microkernel, macrokernel and packing, as in BLIS, that matmuls and convolutions are built from.
// Strides are in floats.
namespace regraft::cpu {

struct Matrix {
  const float* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  Matrix from(int64_t row, int64_t column) const {
    return {data ? data + row * row_stride + column * column_stride : nullptr, row_stride, column_stride};
  }
};

/// A matrix cut into panels of `panel_width()` columns. The last panel can be read at its full width.
struct Panels {
  const float* data;
  int64_t row_stride;
  int64_t panel_stride;
};

/// Two vectors of this processor: BLIS's NR.
int64_t panel_width();
/// The rows of the microkernel's tile. So many rows of a are a strip, which BLIS calls a micro-panel.
inline constexpr int64_t kMR = 6;

/// c[m, n] = start + a[m, k] b[k, n]
struct PanelMatmul {
  int64_t m;
  int64_t n;
  int64_t k;
  Matrix a;
  Panels b;
  float* c;
  int64_t c_stride;
  /// Null for zeros. It may be `c` itself, or one row with a stride of 0.
  Matrix start = {};
  /// If so, `a` comes from `pack_a_panels`, and only its address counts.
  bool is_a_packed = false;
  /// Its bias is ignored.
  EpilogueArgs epilogue = {};
};

/// On one thread, and fastest if `b` fits the second-level cache.
void macrokernel(const PanelMatmul& matmul, const PrefetchRegion& next = {});

/// Copies b[k, n], one of whose strides is 1, to panels that lie one after the other. Pads the last with zeros.
Panels pack_panels(Matrix b, int64_t k, int64_t n, float* packed);

/// Copies a[m, k], whose row stride is 1, so that each strip is read in the order it lies in.
void pack_a_panels(Matrix a, int64_t m, int64_t k, float* packed);
int64_t packed_a_size(int64_t m, int64_t k);

}  // namespace regraft::cpu
