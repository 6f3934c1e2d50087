#pragma once

#include <vector>

#include "edit/transaction.h"

namespace regraft {

/// Where an exporter has written a fixed batch size into a graph.
struct BatchPlan {
  /// An operand with one example, such as a class token, that must be given to each of another operand's.
  struct Repeat {
    ir::Node* node;
    size_t input;
    size_t like;
    int axis;
  };

  /// New shapes for reshapes, with -1 for the axis that holds the batch.
  std::vector<std::pair<ir::Node*, Shape>> shapes;
  std::vector<Repeat> repeats;
  /// The reshapes that the batch could be followed to.
  NodeSet reached;
};

/// Follows the first axis of these inputs, whose size is fixed, through the transposes and reshapes of their graph.
BatchPlan follow_batch(ir::Graph& graph, const Tensors& inputs);

/// `x`, whose size along the axis is 1, with that of `like`.
Tensor repeated_along(int axis, Tensor x, Tensor like);

}  // namespace regraft
