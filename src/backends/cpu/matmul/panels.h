#pragma once

#include <cstdint>

#include "backends/cpu/conv/epilogue.h"
#include "backends/cpu/matmul/prefetch.h"

// The register-level matmul that products and Winograd convolutions are built from. Strides are in floats.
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

/// Two vectors of this processor.
int64_t panel_width();
/// The rows of a result that are held in registers together.
inline constexpr int64_t kStripHeight = 6;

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
  /// If so, `a` comes from `pack_strips`, and only its address counts.
  bool has_strips = false;
  /// Its bias is ignored.
  EpilogueArgs finish = {};
};

/// On one thread, and fastest if `b` fits the second-level cache.
void multiply_panels(const PanelMatmul& product, const PrefetchRegion& next = {});

/// Copies b[k, n], one of whose strides is 1, to panels that lie one after the other. Pads the last with zeros.
Panels pack_panels(Matrix b, int64_t k, int64_t n, float* packed);

/// Copies a[m, k], whose row stride is 1, so that each strip is read in the order it lies in.
void pack_strips(Matrix a, int64_t m, int64_t k, float* packed);
int64_t strips_size(int64_t m, int64_t k);

}  // namespace regraft::cpu
