#include "formats/tf/trainable.h"

#include <algorithm>
#include <unordered_set>

#include "formats/fixed_values.h"
#include "formats/tf/nodes.h"
#include "formats/tf/norms.h"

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

/// Freezing leaves the node that read the variable.
bool reads_as_variable(const ir::Node& user, size_t /*position*/) {
  return is_identity(user) &&
         (user.name().ends_with("/read") || user.name().find("ReadVariableOp") != std::string::npos);
}

bool uses_as_kernel(const ir::Node& user, size_t position) {
  const bool is_layer = user.op.ends_with("MatMul") || user.op.starts_with("BatchMatMul") ||
                        is_op(user, {"Conv2D", "Conv3D", "Conv2DBackpropInput", "DepthwiseConv2dNative"});
  return is_layer && position == 1;
}

bool uses_as_bias(const ir::Node& user, size_t position) { return is_op(user, "BiasAdd") && position == 1; }

Arithmetic arithmetic_of(const ir::Node& node) {
  if (is_op(node, {"Add", "AddV2", "BiasAdd"})) return Arithmetic::add;
  if (is_op(node, "Sub")) return Arithmetic::subtract;
  if (is_op(node, "Mul")) return Arithmetic::multiply;
  if (is_op(node, {"Pow", "Square", "Exp", "Abs", "Sigmoid", "Tanh", "Relu", "Softplus", "Erf", "Sin", "Cos"}))
    return Arithmetic::nonlinear;
  return is_op(node, {"RealDiv", "Div"}) ? Arithmetic::divide : Arithmetic::other;
}

/// The stored tensor that an operand is a copy, a cast or a reshaping of. Null if there is none.
const ir::Node* leaf_behind(Tensor operand) {
  while (operand) {
    const ir::Node& node = definition_of(operand)->producer();
    if (node.cell) return &node;
    operand = is_op(node, {"Cast", "Reshape"}) && !node.inputs().empty() ? node.input(0) : Tensor();
  }
  return nullptr;
}

/// All that a frozen graph shows of its constants.
class RoleInference {
 public:
  explicit RoleInference(const ir::Graph& graph) {
    bool has_layers = false;
    for (const ir::Node* node : graph.nodes()) {
      has_layers |= node->cell && has_use(*node, uses_as_kernel);
      if (const std::optional<BatchNorm> norm = batch_norm_at(*node)) add(*norm);
    }
    // Without a layer to prepare the input for, the arithmetic is the model.
    if (has_layers) normalizers_ = input_normalizers(forward_order(graph), arithmetic_of);
  }

  ir::Role role_of(const ir::Node& leaf) const {
    if (const auto recorded = role_for_word(attribute_or(leaf, kRoleAttribute, std::string()))) return *recorded;
    const Array value = leaf.cell->read();
    if (!is_inexact(value.dtype()) || value.rank() == 0) return ir::Role::constant;
    if (statistics_.contains(&leaf)) return ir::Role::state;
    if (has_use(leaf, uses_as_kernel)) return ir::Role::weight;
    const bool is_plausible =
        has_use(leaf, reads_as_variable) || has_use(leaf, uses_as_bias) || of_norms_.contains(&leaf);
    const bool is_fixed = is_named_as_statistic(leaf.name()) || normalizers_.contains(&leaf) || is_used_as_state(leaf);
    return is_plausible && !is_fixed && !is_sinusoidal(value) ? ir::Role::weight : ir::Role::constant;
  }

 private:
  void add(const BatchNorm& norm) {
    const ir::Node* mean = leaf_behind(norm.mean);
    const ir::Node* variance = leaf_behind(norm.variance);
    if (!mean || !variance || mean->cell->read().size() == 0) return;
    bool is_layer = !norm.epsilon || has_use(*mean, reads_as_variable);
    for (const ir::Node* weight : {leaf_behind(norm.scale), leaf_behind(norm.offset)}) {
      // A layer without a scale is given ones.
      if (!weight || is_uniform(weight->cell->read())) continue;
      of_norms_.insert(weight);
      is_layer = true;
    }
    if (is_layer) statistics_.insert({mean, variance});
  }

  std::unordered_set<const ir::Node*> statistics_;
  std::unordered_set<const ir::Node*> of_norms_;
  std::unordered_set<const ir::Node*> normalizers_;
};

}  // namespace

bool is_used_as_state(const ir::Node& leaf) { return has_use(leaf, uses_as_state); }

void find_frozen_weights(ir::Graph& graph) {
  const ir::Nodes nodes = graph.nodes();
  if (std::ranges::any_of(nodes, [](const ir::Node* node) { return is_variable(*node); })) return;
  const RoleInference inference(graph);
  for (ir::Node* node : nodes) {
    if (node->role != ir::Role::constant) continue;
    node->role = inference.role_of(*node);
    if (node->role != ir::Role::constant) graph.add_alias(node->name(), node->output());
  }
}

}  // namespace regraft::tf
