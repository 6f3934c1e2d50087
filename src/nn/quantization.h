#pragma once

#include "array/narrow_dtypes.h"
#include "ops/convolution.h"

// Quantised models compute the same integers as on any other runtime. Gradients pass straight through rounding,
// wherever it does not saturate.
namespace regraft::ops {

/// (levels, scale, zero point) with QuantizedLayout; a float32 matrix. The scale is float32, with an element for each
/// block. The zero point is a scalar, or has one for each block too; it is float32, or of the kind that levels are.
extern const OpDef dequantize_op;
/// (a, b, a's zero point, b's) with Matmul; int32. The operands are 8-bit, and have rank 2 or more. A zero point has
/// its operand's dtype, and one element, or one for each row of a or column of b.
extern const OpDef integer_matmul_op;

/// An integer of up to 8 bits.
constexpr bool is_level(DType dtype) {
  return dtype == DType::int8 || dtype == DType::uint8 || is_storage_integer(dtype);
}

/// A matrix of levels, in blocks that share a scale and a zero point. The last ones may be smaller.
struct QuantizedLayout {
  int64_t block_rows;
  int64_t block_columns;
  /// Rows of levels may be longer.
  int64_t columns;
  /// Below 8, the levels are packed as for `unpack_bytes`.
  int64_t bits = 8;
  /// Whether the model lets a matmul round its other operand to integers, block by block. Zero points are then whole.
  bool allows_fixed_point = false;

  /// Whether the zero point is packed too.
  bool is_packed(const Type& zero_point) const { return bits < 8 && zero_point.dtype == DType::uint8; }
  bool operator==(const QuantizedLayout&) const = default;
  Attributes describe() const { return {{"block", Shape{block_rows, block_columns}}, {"bits", bits}}; }
};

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
/// The same for a matrix whose parts are as for `dequantize_op`, or would be once cast.
Tensor dequantize_matrix(const Quantized& x, const QuantizedLayout& layout, DType dtype);
/// As quantisation-aware training simulates it, between the levels `first` and `last`. The bounds broadcast against
/// `x`.
Tensor fake_quantize(Tensor x, Tensor low, Tensor high, int first, int last);

/// The levels of TensorFlow's QuantizeAndDequantize, which keep zero at zero.
struct SymmetricLevels {
  /// A scalar.
  Tensor bits;
  bool is_signed = true;
  bool is_narrow = false;
  bool rounds_halves_up = false;
  bool saturates = true;
};

/// Rounds `x` to the finest such levels that reach from `low` to `high`, which broadcast against it. Has no gradient.
Tensor round_to_levels(Tensor x, Tensor low, Tensor high, const SymmetricLevels& levels);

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
