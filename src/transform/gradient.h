#pragma once

#include "graph/graph.h"

// The Gradient node. It stands for a backward pass until lowering, when ranks are known and all edits have been made.
namespace regraft {

/// Inputs: the ys, the xs, then the grad_ys that were given. Outputs: a gradient for each x.
extern const OpDef gradient_op;

struct GradientOperands {
  Tensors ys;
  Tensors xs;
  /// One for each y; null for all ones.
  Tensors grad_ys;
};

/// Sorts the inputs of a Gradient node, or their lowered forms, by their part.
GradientOperands gradient_operands(const ir::Node& node, const Tensors& inputs);

/// Whether this input of the node is one of the xs of a Gradient.
bool is_gradient_target(const ir::Node& node, size_t input);
bool is_differentiated_against(Tensor tensor);

/// Checks the paths, and adds one Gradient node. An x from which no path leads to a y gets a null Tensor.
Tensors add_gradient(const GradientOperands& operands);

}  // namespace regraft
