#include "core/training.h"

#include <algorithm>

#include "core/elementwise.h"
#include "core/shape.h"
#include "core/state.h"

namespace regraft::ops {

constinit const OpDef step_op{
    .name = "step",
    .kind = OpKind::structural,
    .expand = [](const ir::Node&, const Tensors&, Lowerer&) -> Tensors { return {}; },
    .differentiable = Operands::none(),
};

ir::Node& step(ir::Graph& graph, const Tensors& reads, const ir::Nodes& assignments, Step params) {
  ir::Node& node = emit_typed(graph, {.def = &step_op, .params = params}, reads, {});
  for (ir::Node* assignment : assignments) node.add_control_input(*assignment);
  return node;
}

ir::Node* own_step(const ir::Graph& graph) {
  for (ir::Node* node : graph.nodes()) {
    const bool is_own = node->is(step_op) && node->params.as<Step>().is_graphs_own;
    if (is_own && node->name().find('/') == std::string::npos) return node;
  }
  return nullptr;
}

void declare_own_step(ir::Graph& graph, const Tensors& reported, const ir::Nodes& effects) {
  graph.name_after(step(graph, reported, effects, {.only_groups = true, .is_graphs_own = true}), "training_step");
}

bool has_step_in_training_mode(const ir::Graph& snapshot) {
  return std::ranges::any_of(
      snapshot.nodes(), [](const ir::Node* node) { return node->is(step_op) && node->params.as<Step>().training; });
}

bool can_move_statistics(ir::Graph& lowered) {
  return lowered.cursor.region == nullptr || lowered.cursor.region == &lowered;
}

const ir::Node* variable_behind(Tensor read) {
  while (read->produced_by(identity_op) || read->produced_by(cast_op)) read = read->producer().input(read->index());
  return read->produced_by(variable_op);
}

void move_statistic(Tensor running, Tensor batch, double momentum) {
  const ir::Node* variable = variable_behind(running);
  if (!variable) return;
  ir::Graph& graph = graph_of(running);
  const auto moved = [&](Tensor old) {
    return to_tensor(graph, to_tensor(graph, old, batch.dtype()) * momentum + batch * (1 - momentum), old.dtype());
  };
  for (ir::Node* effect : graph.exit().control_inputs()) {
    if (effect->is(assign_op) && effect->cell == variable->cell) return effect->set_input(0, moved(effect->input(0)));
  }
  keep_for_effect(emit_typed(graph, {.def = &assign_op, .cell = variable->cell}, {moved(variable->output())}, {}));
}

}  // namespace regraft::ops
