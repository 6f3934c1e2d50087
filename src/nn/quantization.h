#pragma once

#include "ops/convolution.h"

// Quantised models compute the same integers as on any other runtime, but in floats. Gradients pass straight through
// rounding, wherever it does not saturate.
namespace regraft::ops {

/// Stands for `(levels - zero_point) * scale`. The zero point may be null.
struct Quantized {
  Tensor levels;
  Tensor scale;
  Tensor zero_point = {};
};

/// What shares a scale and a zero point, if there are several: each index along an axis, or each block of that many.
struct Granularity {
  int64_t axis = -1;
  int64_t block = 0;

  /// A scale or a zero point, shaped to broadcast against `x`. Null stays null.
  Tensor spread(Tensor parameter, Tensor x) const;
};

/// Rounds what is divided by its scale already, and shifts it by a zero point that may be null. Integers always
/// saturate.
Tensor quantize(Tensor scaled, Tensor zero_point, DType dtype, bool saturate = true);
/// To uint8, over the range of `x` and zero.
Quantized quantize_dynamically(Tensor x);
Tensor dequantize(const Quantized& x, const Granularity& granularity = {}, DType dtype = DType::float32);
/// As quantisation-aware training simulates it, between the levels `first` and `last`. The bounds broadcast against
/// `x`.
Tensor fake_quantize(Tensor x, Tensor low, Tensor high, int first, int last);

// Exact int32 sums of 8-bit operands, whose scales are not read. `a` may have a zero point for each row.
Tensor integer_matmul(const Quantized& a, const Quantized& b);
Tensor integer_conv(const Quantized& x, const Quantized& weights, const Convolution& how);
/// What those sums of a product are to be multiplied by.
Tensor product_scale(const Quantized& a, const Quantized& b);
/// The product as floats.
Tensor quantized_matmul(const Quantized& a, const Quantized& b);

/// Splits each byte along the last axis into fields of `bits`, lowest first.
Tensor unpack_bytes(Tensor bytes, int64_t bits);

}  // namespace regraft::ops
