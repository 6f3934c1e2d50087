#pragma once

#include "ops/builder.h"

// Ops that read or change a shape without computing on the elements.
namespace regraft::ops {

extern const OpDef identity_op, stop_gradient_op, shape_of_op, iota_op;
extern const OpDef reshape_op, expand_dims_op, squeeze_op;  // expand_dims and squeeze take OnAxes.
extern const OpDef transpose_op;                            // Takes OnAxes: the input axis for each output axis.
extern const OpDef broadcast_to_op, sum_to_op;

/// 0, 1, ..., count - 1, as int64.
Tensor iota(Tensor count);
/// The index along `axis`, shaped to broadcast against `x`.
Tensor iota_along(Tensor x, int64_t axis);

Tensor full(ir::Graph& graph, const Sizes& shape, const Operand& value, DType dtype);

/// Some of the dimensions, as an int64 vector.
Tensor dims_of(Tensor x, const Axes& axes);
/// The dimensions from `first` up to but not including `end`.
Tensor dims_between(Tensor x, int64_t first, int64_t end);
/// The product of some of the dimensions, as an int64 scalar.
Tensor count_over(Tensor x, const Axes& axes);

/// Makes one axis of those from `first` up to but not including `end`. If there are none, inserts an axis of size 1.
Tensor merge_axes(Tensor x, int64_t first, int64_t end);
/// A matrix whose rows are indexed by the axes before `axis`, which may equal the rank.
Tensor flatten_2d(Tensor x, int64_t axis);
/// Turns a vector into a tensor of rank `rank` that extends along `axis`, for broadcasting.
Tensor align_with_axis(Tensor vector, int64_t axis, int rank);

/// Undoes broadcasting: sums over the leading axes that `shape` lacks, and over those where it has a 1.
Tensor sum_to(Tensor x, const Sizes& shape);
/// `sum_to` the shape of `like`, and no node at all if the shapes are certain to be equal. For derivative rules.
Tensor sum_like(Tensor x, Tensor like);

Axes inverse_permutation(const Axes& order);

}  // namespace regraft::ops
