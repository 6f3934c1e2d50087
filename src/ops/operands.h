#pragma once

#include "ops/builder.h"

// Checking, converting and aligning operands.
namespace regraft::ops {

/// A cast, or no node at all if `x` has the dtype.
Tensor as(Tensor x, DType dtype);
/// `x` as a float of at least 32 bits.
Tensor widened(Tensor x);
/// From any tensor of one element.
Tensor to_scalar(Tensor x);
/// Gives `x`, after checking its rank.
Tensor with_rank(Tensor x, int rank, std::string_view what = "its input");
/// A one-element operand that decides a rank or an attribute.
int64_t constant_integer(Tensor operand, std::string_view what);
/// Indices as int64. The run fails at a negative one, which core ops would count from the end.
Tensor checked_indices(Tensor indices);

/// The extreme finite values of a dtype.
Array lowest_value(DType dtype);
Array highest_value(DType dtype);

Axes all_but(const Axes& axes, int rank);
/// Appends axes of size 1, so that `x` broadcasts against the leading axes of a tensor of this rank.
Tensor extend_to_rank(Tensor x, int rank);
/// Shapes `values`, which has the sizes of `x` on these axes, to broadcast against it. Null stays null.
Tensor along_axes(Tensor values, const Axes& axes, Tensor x);
inline Tensor per_channel(Tensor vector, Tensor x) { return along_axes(vector, {1}, x); }

}  // namespace regraft::ops
