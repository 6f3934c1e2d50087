#include "tf/training.h"

#include <algorithm>
#include <unordered_set>

#include "core/core.h"
#include "core/training.h"
#include "graph/order.h"
#include "tf/dialect.h"
#include "tf/lower/table.h"
#include "tf/model_file.h"
#include "tf/nodes.h"

namespace regraft::tf {
namespace {

using namespace ops;

/// Keras's default. A graph for inference does not record the model's own.
constexpr double kMomentum = 0.99;

bool is_fused(const ir::Node& node) { return is_op(node, {"FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"}); }

bool is_fused_for_inference(const ir::Node& node) {
  return is_fused(node) && node.inputs().size() == 5 && !attribute_or(node, "is_training", true);
}

bool mentions(const ir::Node& node, std::string_view word) { return node.name().find(word) != std::string::npos; }

/// Whether the branch has dropout, or normalises by the statistics of the batch.
bool trains(const ir::Region& branch) {
  return std::ranges::any_of(branch.graph->nodes(), [](const ir::Node* node) {
    return is_fused(*node) ? !is_fused_for_inference(*node)
                           : is_op(*node, "RandomUniform") && mentions(*node, "dropout");
  });
}

/// Whether some If trains just when this flag, or a copy of it, holds.
bool turns_training_on(Tensor flag) {
  return std::ranges::any_of(flag->users(), [&](const ir::Node* user) {
    if (is_identity(*user) || is_op(*user, "Squeeze")) return turns_training_on(user->output());
    return is_op(*user, {"If", "StatelessIf"}) && user->input(0) == flag &&
           std::ranges::all_of(user->regions, [](const ir::Region& branch) {
             return trains(branch) == (branch.name == "then_branch");
           });
  });
}

bool is_mode_switch(const ir::Node& node, const Tensors& inputs) {
  if (!is_op(node, "PlaceholderWithDefault") || inputs.size() != 1) return false;
  if (inputs[0].dtype() != DType::boolean || inputs[0].rank() != 0) return false;
  const std::string name = node.name().substr(node.name().rfind('/') + 1);
  return has_word("keras_learning_phase is_training training phase_train", name) || turns_training_on(node.output());
}

/// Whether the node's file lists it among the ops to run with every training step.
bool is_listed_update(const ir::Node& node) {
  const proto::NodeDef* definition = node_def_of(node);
  if (!definition) return false;
  const auto& collections = model_of(node).meta_graph->collection_def();
  const auto updates = collections.find("update_ops");
  return updates != collections.end() &&
         std::ranges::any_of(updates->second.node_list().value(), [&](std::string_view name) {
           return name.substr(0, name.find(':')) == definition->name();
         });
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

bool is_statistic_update(const ir::Node& node) {
  // Keras lists none.
  return is_listed_update(node) || (mentions(node, "AssignMovingAvg") && assigns_variable(node));
}

ir::Nodes statistic_updates(const ir::Graph& graph, const ir::Graph& snapshot) {
  std::unordered_set<Tensor> fed;
  for (const Tensor parameter : snapshot.parameters()) fed.insert(parameter->source);
  std::unordered_set<const Cell*> read;
  for (const ir::Node* node : snapshot.nodes()) read.insert(node->cell.get());
  // The averages of weights have the same name, but a model does not read those.
  const auto is_wanted = [&](const ir::Node& update) {
    if (is_listed_update(update)) return true;
    const ir::Node& variable = definition_of(update.input(0))->producer();
    return variable.role == ir::Role::state && read.contains(variable.cell.get());
  };
  const auto lies_outside = [&](const ir::Node* node) {
    return node->role == ir::Role::input || (node->role == ir::Role::weight && !read.contains(node->cell.get()));
  };
  ir::Nodes updates = graph.nodes();
  std::erase_if(updates, [&](ir::Node* node) {
    if (!is_statistic_update(*node) || !is_wanted(*node)) return true;
    return std::ranges::any_of(ir::ancestors({node}, fed), lies_outside);
  });
  return updates;
}

bool spells_out_training(const ir::Node& node) { return is_choice(node) && std::ranges::any_of(node.regions, trains); }

Tensors lower_for_training(const ir::Node& node, const Tensors& inputs, Lowerer& lowerer) {
  if (is_mode_switch(node, inputs)) return {to_tensor(lowerer.graph(), true, DType::boolean)};
  if (!can_move_statistics(lowerer.graph())) return {};
  if (is_fused_for_inference(node)) return lower_fused(node, inputs, lowerer);
  return is_op(node, {"Add", "AddV2"}) && inputs.size() == 2 ? lower_spelt_out(inputs[0], inputs[1]) : Tensors{};
}

}  // namespace regraft::tf
