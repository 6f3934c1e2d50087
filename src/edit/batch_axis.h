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

  /// A reshape that stands for a transpose, as it can for a batch of one.
  struct Move {
    ir::Node* reshape;
    /// Of its operand, in four axes. The middle two change places, and one of them is -1 for the batch.
    Shape sizes;
  };

  /// New shapes for reshapes, with -1 for the axis that holds the batch.
  std::vector<std::pair<ir::Node*, Shape>> shapes;
  std::vector<Repeat> repeats;
  std::vector<Move> moves;
  /// The reshapes that the batch could be followed to.
  NodeSet reached;
};

/// Follows the first axis of these inputs, whose size is fixed, through the transposes and reshapes of their graph.
/// With `may_move`, a batch of one goes to an axis of size 1 even where a reshape alone could not bring it there.
BatchPlan follow_batch(ir::Graph& graph, const Tensors& inputs, bool may_move = false);

/// What takes that operand's place among the node's `operands`.
Tensor repeated(const BatchPlan::Repeat& repeat, const Tensors& operands);
/// What takes the place of `x`, which is that reshape's operand.
Tensor moved(const BatchPlan::Move& move, Tensor x);

}  // namespace regraft
