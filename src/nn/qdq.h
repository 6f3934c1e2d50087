#pragma once

#include "ops/builder.h"

// Quantisation that is spelt out around float ops, where a runtime finds it and picks integer kernels. These ops keep
// their identity even on constants, so that a writer meets each whole.
namespace regraft::ops {

/// (x, scale, zero point): x, rounded to the nearest level. The scale is float32 and the zero point uint8. Both are
/// scalars, or vectors over the last axis.
extern const OpDef quantize_dequantize_op;
/// The same operands, and x as it is. A runtime whose integer kernels cannot give floats may round it so.
extern const OpDef quantizable_op;
/// (x, low, high) with LevelRange: the same as TensorFlow simulates it in training. It has no derivative of its own.
extern const OpDef fake_quantize_op;
/// (levels, scale) with OnAxis: int8 or int32 levels, times a float32 scale for each index along the axis.
extern const OpDef dequantize_channels_op;
/// (levels, scale, zero point): a matrix of 4-bit levels, with a float32 scale and a zero point for each `kBlockRows`
/// of a column. Levels and zero points are packed along the rows, as for `unpack_bytes`.
extern const OpDef dequantize_blocks_op;

inline constexpr int64_t kBlockRows = 32;

struct LevelRange {
  int64_t first;
  int64_t last;
  bool operator==(const LevelRange&) const = default;
  Attributes describe() const { return {{"first", first}, {"last", last}}; }
};

Tensor quantize_dequantize(Tensor x, Tensor scale, Tensor zero_point);
Tensor quantizable(Tensor x, Tensor scale, Tensor zero_point);
Tensor dequantize_channels(Tensor levels, Tensor scale, int axis);
Tensor dequantize_blocks(Tensor levels, Tensor scale, Tensor zero_point);

/// A `fake_quantize_op` as a `quantize_dequantize_op`, which differs only at ties. Null if it has over 256 levels.
Tensor fake_as_quantize_dequantize(const ir::Node& node);

/// Whether a file's node makes floats again of the levels that another has just rounded.
bool is_dequantization(const ir::Node& node);
/// What such a node makes of `x`, or else `x`.
Tensor dequantized(Tensor x);

/// If the node is the step of a quantiser that rounds, or that passes through integers: the value without that step.
Tensor without_rounding(const ir::Node& node);
/// If the node holds a quantiser's levels within their range, and the lowest stands for zero: what it rounded.
Tensor rectified_by(const ir::Node& node);

}  // namespace regraft::ops
