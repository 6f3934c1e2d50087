#include "tf/trainable.h"

#include <algorithm>

#include "tf/nodes.h"

namespace regraft::tf {
namespace {

/// Whether `test(user, position)` holds for a node that reads the leaf or a copy of it.
bool has_use(const ir::Node& leaf, bool (*test)(const ir::Node&, size_t)) {
  for (Tensors pending{leaf.output()}; !pending.empty();) {
    const Tensor tensor = pending.back();
    pending.pop_back();
    for (const ir::Node* user : tensor->users()) {
      const auto position = static_cast<size_t>(std::ranges::find(user->inputs(), tensor) - user->inputs().begin());
      if (test(*user, position)) return true;
      const bool copies = is_identity(*user) || is_op(*user, "ReadVariableOp") || (is_switch(*user) && position == 0);
      if (copies) std::ranges::copy(user->outputs(), back_inserter(pending));
    }
  }
  return false;
}

bool uses_as_state(const ir::Node& user, size_t position) {
  const bool is_optimizer = assigns_variable(user) && user.op.find("Apply") != std::string::npos;
  const bool accumulates = user.op.starts_with("AssignAdd") || user.op.starts_with("AssignSub");
  const bool is_statistic = user.op.starts_with("FusedBatchNorm") && position >= 3;
  return (is_optimizer && position > 0) || (accumulates && position == 0) || is_statistic;
}

bool uses_as_weight(const ir::Node& user, size_t position) {
  // Freezing leaves the node that read the variable.
  if (is_identity(user))
    return user.name().ends_with("/read") || user.name().find("ReadVariableOp") != std::string::npos;
  const bool is_layer = user.op.ends_with("MatMul") || user.op.starts_with("BatchMatMul") || user.op == "BiasAdd" ||
                        is_op(user, {"Conv2D", "Conv3D", "Conv2DBackpropInput", "DepthwiseConv2dNative"});
  return is_layer && position == 1;
}

bool is_named_as_statistic(const ir::Node& leaf) {
  const auto has = [&](const char* word) { return leaf.name().find(word) != std::string::npos; };
  return has("moving_mean") || has("moving_variance");
}

}  // namespace

bool is_used_as_state(const ir::Node& leaf) { return has_use(leaf, uses_as_state); }

void find_frozen_weights(ir::Graph& graph) {
  const ir::Nodes nodes = graph.nodes();
  if (std::ranges::any_of(nodes, [](const ir::Node* node) { return is_variable(*node); })) return;
  for (ir::Node* node : nodes) {
    if (node->role != ir::Role::constant) continue;
    const Type& type = node->output()->declared;
    if (!is_float(type.dtype) || type.rank() == 0 || is_named_as_statistic(*node)) continue;
    if (!has_use(*node, uses_as_weight) || is_used_as_state(*node)) continue;
    node->role = ir::Role::weight;
    graph.add_alias(node->name(), node->output());
  }
}

}  // namespace regraft::tf
