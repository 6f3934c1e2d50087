#pragma once

#include <functional>

#include "ir/graph.h"

// A gradient that the user, or a file, supplies for a node.
//
// The node's op moves to a new node, and the old one turns into a CustomGradient of that one's outputs. So the names
// and handles that the user has all lie behind the override, and no gradient can slip past it.
namespace regraft {

/// Inputs: those that get a gradient, those that the rule only reads, then the values. Outputs: the values.
extern const OpDef custom_gradient_op;
/// Inputs: the values. Outputs: the same, with no gradient.
extern const OpDef stopped_gradient_op;

/// The inputs that a node of either op passes on.
Tensors values_of_override(const ir::Node& node);

/// For a lowering: gives `values` again, and has `region` compute the gradients of `targets`. Its parameters are the
/// gradients of the values and then `reads`.
Tensors with_gradient(const Tensors& values, std::shared_ptr<const ir::Graph> region, const Tensors& targets,
                      const Tensors& reads);

/// A CustomGradient node before it has its values.
struct CustomGradient {
  ir::Operation operation;
  Tensors operands;
};

/// Calls the rule once, to record what it computes. An empty rule stops the gradient.
CustomGradient trace_gradient(
    const ir::Node& node,
    const std::function<Tensors(const Tensors& inputs, const Tensors& outputs, const Tensors& grads)>& rule);
/// Takes the place of any earlier override of the node.
void install_gradient(ir::Node& node, CustomGradient gradient);

/// Whether a lowered node has a custom or a straight-through gradient.
bool has_gradient_rule(const ir::Node& node);
/// Whether it is a `stop_gradient` that one might otherwise pass.
bool stops_a_gradient(const ir::Node& node);

}  // namespace regraft
