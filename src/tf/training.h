#pragma once

#include "graph/graph.h"

// Batch normalisation that was saved for inference, in a run that is in training mode.
namespace regraft::tf {

/// The leaves that hold the node's moving mean and variance, if it is a fused batch normalisation.
ir::Nodes stored_statistics(const ir::Node& node);

/// The outputs of a node that ends such a normalisation, from the statistics of the batch, which move the stored ones.
/// Nothing for any other node.
Tensors lower_for_training(const ir::Node& node, const Tensors& inputs, Lowerer& lowerer);

}  // namespace regraft::tf
