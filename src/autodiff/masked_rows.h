#pragma once

#include "autodiff/dependence.h"

// A softmax over a row that is wholly masked with -inf is NaN, and so is the rest of that example. A loss may well
// leave the example out. The chain rule's own ops then pass no NaN on, but a matrix product would, and guarding one
// costs two passes over its operands. So only those behind such a softmax are guarded.
namespace regraft {

/// What follows from a softmax that may have such a row, and whose NaNs the model does not replace. `nodes` are in
/// topological order, and hold all that they read.
TensorSet behind_masked_rows(const ir::Nodes& nodes);

/// An operand of a matrix product, with 0 for the NaNs in the rows or columns that meet only zeros of `gradient`.
Tensor guarded_operand(const ir::Node& product, size_t operand, Tensor gradient);

}  // namespace regraft
