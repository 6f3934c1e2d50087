#pragma once

#include <optional>
#include <vector>

#include "edit/transaction.h"

namespace regraft {

/// Where an exporter has written a fixed batch size into a graph.
struct BatchPlan {
  /// The operand of the same node that has the batch, and its axis. None where the node broadcasts to a shape.
  struct Source {
    std::optional<size_t> input;
    int axis = 0;
  };

  /// An operand that is the same for all examples, such as a class token, and must be given to each new one.
  struct Repeat {
    ir::Node* node;
    size_t input;
    int axis;
    Source source;
  };

  /// New shapes for reshapes, with -1 for the axis that holds the batch.
  std::vector<std::pair<ir::Node*, Shape>> shapes;
  std::vector<Repeat> repeats;
  /// The reshapes that the batch could be followed to.
  NodeSet reached;
};

/// Follows the first axis of these inputs, whose size is fixed, through the transposes and reshapes of their graph.
BatchPlan follow_batch(ir::Graph& graph, const Tensors& inputs);

/// What takes that operand's place among the node's `operands`.
Tensor repeated(const BatchPlan::Repeat& repeat, const Tensors& operands);

}  // namespace regraft
