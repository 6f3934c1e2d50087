#pragma once

#include <string>
#include <vector>

#include "ir/graph.h"

// What a TensorFlow graph does differently in a run that is in training mode.
namespace regraft::tf {

/// Whether the node is there to move a running statistic.
bool is_statistic_update(const ir::Node& node);
/// The graph's own updates of batch statistics, as far as they need no input or weight that a snapshot of it lacks.
ir::Nodes statistic_updates(const ir::Graph& graph, const ir::Graph& snapshot);

/// Dialect::has_own_mode.
bool spells_out_training(const ir::Node& node);

/// In a run in training mode: true for a graph's own switch into training that was not fed, and what a batch
/// normalisation or a Dropout layer gives in that mode. Nothing for any other node.
Tensors lower_for_training(const ir::Node& node, const Tensors& inputs, Lowerer& lowerer);

/// What the nodes' files lack for training, as far as one can tell without lowering. A sentence each.
std::vector<std::string> training_notes(const ir::Nodes& nodes);

}  // namespace regraft::tf
