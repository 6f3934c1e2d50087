#pragma once

#include "graph/graph.h"

// What a TensorFlow graph does differently in a run that is in training mode.
namespace regraft::tf {

/// The leaves that hold the node's moving mean and variance, if it is a fused batch normalisation.
ir::Nodes stored_statistics(const ir::Node& node);

/// Whether the node is there to move a running statistic.
bool is_statistic_update(const ir::Node& node);
/// The graph's own updates of batch statistics, as far as they need no input or weight that a snapshot of it lacks.
ir::Nodes statistic_updates(const ir::Graph& graph, const ir::Graph& snapshot);

/// Dialect::has_own_mode.
bool spells_out_training(const ir::Node& node);

/// True, for a graph's own switch into training that was not fed. For a node that ends a batch normalisation for
/// inference, the outputs from the statistics of the batch, which move the stored ones. Nothing for any other node.
Tensors lower_for_training(const ir::Node& node, const Tensors& inputs, Lowerer& lowerer);

}  // namespace regraft::tf
