#include "tf/training.h"

#include "core/core.h"
#include "core/training.h"
#include "tf/lower/table.h"
#include "tf/nodes.h"

namespace regraft::tf {
namespace {

using namespace ops;

/// Keras's default. A graph for inference does not record the model's own.
constexpr double kMomentum = 0.99;

bool is_fused_for_inference(const ir::Node& node) {
  return is_op(node, {"FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"}) && node.inputs().size() == 5 &&
         !attribute_or(node, "is_training", true);
}

Tensors lower_fused(const ir::Node& node, const Tensors& inputs, Lowerer& lowerer) {
  ir::Node in_training(node.graph(), node, node.id());
  in_training.attrs["is_training"] = true;
  in_training.attrs["exponential_avg_factor"] = 1.0;
  Tensors outputs = find_lowering(node.op)->lower(TfNode(in_training, inputs, lowerer));
  move_statistic(inputs[3], outputs[1], kMomentum);
  move_statistic(inputs[4], outputs[2], kMomentum);
  return outputs;
}

/// The operands of the lowered op that makes the tensor, or nulls if another op does.
std::pair<Tensor, Tensor> operands(Tensor result, const OpDef& op) {
  const ir::Node* node = result ? result->produced_by(op) : nullptr;
  return node ? std::pair(node->inputs().front(), node->inputs().back()) : std::pair<Tensor, Tensor>();
}

bool is_statistic(Tensor read) {
  const ir::Node* variable = read ? variable_behind(read) : nullptr;
  return variable && variable->role == ir::Role::state && read.rank() == 1;
}

/// Keras 3 spells the layer out, as `tf.nn.batch_normalization` does: `x * slope + (offset - mean * slope)`, where
/// `slope = rsqrt(variance + epsilon) * scale`. The scale and the offset are optional.
Tensors lower_spelt_out(Tensor scaled, Tensor shift) {
  const auto [x, slope] = operands(scaled, multiply_op);
  const auto [offset, subtracted] = operands(shift, subtract_op);
  auto [moving_mean, same_slope] = operands(offset ? subtracted : shift, multiply_op);
  if (!offset) moving_mean = operands(moving_mean, negative_op).first;
  const auto [factor, scale] = operands(slope, multiply_op);
  const Tensor deviation = operands(scale ? factor : slope, divide_op).second;
  const auto [moving_variance, epsilon] = operands(operands(deviation, sqrt_op).first, add_op);
  if (slope != same_slope || !is_statistic(moving_mean) || !is_statistic(moving_variance)) return {};
  if (epsilon->known().size() != 1 || x.rank() < 2) return {};

  const Axes axes = axis_range(0, x.rank() - 1);
  move_statistic(moving_mean, mean(x, axes), kMomentum);
  move_statistic(moving_variance, var(x, axes), kMomentum);
  Tensor y = standardize(x, axes, epsilon->known().to_doubles()[0]);
  if (scale) y = y * scale;
  return {offset ? y + offset : y};
}

}  // namespace

ir::Nodes stored_statistics(const ir::Node& node) {
  ir::Nodes leaves;
  for (size_t i = 3; is_fused_for_inference(node) && i < 5; ++i) {
    ir::Node& source = original_of(node.input(i))->producer();
    if (source.cell) leaves.push_back(&source);
  }
  return leaves;
}

Tensors lower_for_training(const ir::Node& node, const Tensors& inputs, Lowerer& lowerer) {
  if (!can_move_statistics(lowerer.graph())) return {};
  if (is_fused_for_inference(node)) return lower_fused(node, inputs, lowerer);
  return is_op(node, {"Add", "AddV2"}) && inputs.size() == 2 ? lower_spelt_out(inputs[0], inputs[1]) : Tensors{};
}

}  // namespace regraft::tf
