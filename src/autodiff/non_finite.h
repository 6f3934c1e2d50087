#pragma once

#include "autodiff/dependence.h"

// A softmax over a row that is wholly masked with -inf is NaN, as is a vector of zeros over its norm, and so is the
// rest of that example. A loss may well leave the example out. The chain rule's own ops then pass no NaN on, but a
// matmul or a convolution would, and guarding one costs passes over its operands. So only those behind such a node are
// guarded.
namespace regraft {

/// What follows from a softmax that may have such a row, or from a division or a logarithm that nothing keeps from
/// zero, unless the model replaces the NaNs. `nodes` are in topological order, and hold all that they read.
TensorSet find_non_finite(const ir::Nodes& nodes);

/// An operand of a node, with 0 for the NaNs and infinities that a matmul or a convolution multiplies only by zeros of
/// `gradient`.
Tensor guarded_operand(const ir::Node& node, size_t operand, Tensor gradient);

}  // namespace regraft
