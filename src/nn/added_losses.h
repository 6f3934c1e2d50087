#pragma once

#include "ir/graph.h"

// Terms that a model computes beside its outputs, as with Keras's `add_loss`.
namespace regraft::ops {

/// These nodes and those that they are computed from, in the graph's order. A model behind the user's `stop_gradient`,
/// such as a teacher, is not being trained.
ir::Nodes nodes_before(ir::Nodes nodes);

/// A second base for a Dialect that has such terms.
class AddedLossRules {
 public:
  virtual ~AddedLossRules() = default;
  /// Whether the node's first input is one. It lists that among its activity penalties.
  virtual bool adds_loss(const ir::Node& node) const = 0;
};

bool adds_loss(const ir::Node& node);

/// Such nodes of the models that `loss` is computed by, unless it has their terms already.
ir::Nodes added_losses(Tensor loss);

}  // namespace regraft::ops
