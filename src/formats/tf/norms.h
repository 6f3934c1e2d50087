#pragma once

#include <optional>

#include "ir/graph.h"
#include "ops/training.h"

// Batch normalisation, in each of TensorFlow's spellings, and what becomes of it in training mode.
namespace regraft::tf {

/// A node's own operands, or tensors before it.
struct BatchNorm {
  Tensor x;
  /// These two may be null.
  Tensor scale;
  Tensor offset;
  Tensor mean;
  Tensor variance;
  /// Null for a fused one, which has it as an attribute.
  Tensor epsilon;
};

/// If the node is a fused one, or ends the arithmetic of `tf.nn.batch_normalization`. Its statistics may be the
/// batch's.
std::optional<BatchNorm> batch_norm_at(const ir::Node& node);
bool is_fused_for_training(const ir::Node& node);

/// Adds what the graph's files say of their norms to a mode whose trained variables are known.
void describe_norms(const ir::Graph& graph, TrainingMode& mode);

/// One that is spelt for inference gives the outputs from the statistics of the batch, and moves the stored ones. One
/// that is spelt for training and is frozen gives those from the stored ones. Nothing for any other node.
Tensors lower_norm_for_training(const ir::Node& node, Lowerer& lowerer);

}  // namespace regraft::tf
