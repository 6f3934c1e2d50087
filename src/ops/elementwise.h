#pragma once

#include "ops/builder.h"

// The elementwise primitives. Operands broadcast, and all have one dtype but for the condition of `where`.
namespace regraft::ops {

// arithmetic.cpp
extern const OpDef add_op, subtract_op, multiply_op, divide_op, fmod_op, power_op, maximum_op, minimum_op, clip_op;
extern const OpDef negative_op, abs_op, sign_op, floor_op, ceil_op, round_op, relu_op;

/// Rounds integers towards zero, as C does. Floats are simply divided.
Tensor truncate_divide(const Operand& a, const Operand& b);

// math.cpp
extern const OpDef sqrt_op, exp_op, expm1_op, log_op, log1p_op, sigmoid_op, erf_op, erfc_op;
extern const OpDef sin_op, cos_op, tan_op, arcsin_op, arccos_op, arctan_op, arctan2_op;
extern const OpDef sinh_op, cosh_op, tanh_op, arcsinh_op, arccosh_op, arctanh_op;

// logic.cpp
extern const OpDef equal_op, less_op, less_equal_op, where_op, cast_op;
extern const OpDef and_op, or_op, xor_op, invert_op, left_shift_op, right_shift_op;

struct Cast {
  DType to;
  bool operator==(const Cast&) const = default;
  Attributes describe() const { return {{"to", to}}; }
};

// For defining them.

/// The broadcast shape of all operands, with this dtype.
Type broadcast_type(const InferArgs& op, DType dtype);
/// The type rule of an op on floats or integers, whose result has the dtype of its operands.
Types numeric_elementwise(const InferArgs& op);
Types float_elementwise(const InferArgs& op);
/// An `elements` rule, from a function of one element of each operand.
std::optional<Dims> map_elements(const InferArgs& op, Dim (*function)(const Dims&));

}  // namespace regraft::ops
