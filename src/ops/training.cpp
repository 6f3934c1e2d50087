#include "ops/training.h"

#include <algorithm>

#include "ops/control_flow.h"
#include "ops/elementwise.h"
#include "ops/shape.h"
#include "ops/state.h"

namespace regraft::ops {
namespace {

/// Inside a region: (decay, term). The variable in the node's cell is to become `variable * decay + term`.
constinit const OpDef move_op{.name = "move", .kind = OpKind::structural};

/// The tensor itself, or for a parameter of a region that is being built, the outer tensor that it captures.
Tensor outermost(Tensor tensor) {
  while (tensor->graph().builder && tensor->producer().role == ir::Role::input) {
    const Tensors& parameters = tensor->graph().parameters();
    const Tensors& captured = tensor->graph().builder->captured();
    const auto from_end = parameters.end() - std::ranges::find(parameters, tensor);
    if (from_end > std::ssize(captured)) break;
    tensor = captured.end()[-from_end];
  }
  return tensor;
}

/// Later ones outrank earlier ones.
enum class Origin : uint8_t { constants, frozen_variables, trained_or_fed };

Origin origin_of(Tensors pending, const TrainingMode& mode) {
  Origin origin = Origin::constants;
  std::unordered_set<const ir::Node*> seen;
  while (!pending.empty()) {
    const Tensor tensor = pending.back();
    pending.pop_back();
    if (!tensor || !is_float(tensor.dtype())) continue;
    const ir::Node& node = outermost(tensor)->producer();
    if (node.role == ir::Role::input || mode.trained.contains(node.cell.get())) return Origin::trained_or_fed;
    if (node.is(variable_op)) origin = Origin::frozen_variables;
    if (seen.insert(&node).second) pending.insert(pending.end(), node.inputs().begin(), node.inputs().end());
  }
  return origin;
}

ir::Node* effect_on(const ir::Graph& region, const OpDef& op, const std::shared_ptr<Cell>& cell) {
  for (ir::Node* effect : region.exit().control_inputs()) {
    if (effect->is(op) && effect->cell == cell) return effect;
  }
  return nullptr;
}

/// Both tensors belong to the region at the cursor.
void move_variable(const std::shared_ptr<Cell>& cell, Tensor decay, Tensor term) {
  ir::Graph& graph = graph_of(term);
  const bool is_inside = &term->graph() != &graph;
  const auto moved = [&](Tensor old) {
    return to_tensor(graph, to_tensor(graph, old, term.dtype()) * decay + term, old.dtype());
  };
  if (ir::Node* earlier = effect_on(term->graph(), is_inside ? move_op : assign_op, cell)) {
    if (is_inside) earlier->set_input(0, earlier->input(0) * decay);
    return earlier->set_input(is_inside ? 1 : 0, moved(earlier->inputs().back()));
  }
  const Tensors inputs = is_inside ? Tensors{decay, term} : Tensors{moved(emit_stored(graph, cell, ir::Role::state))};
  keep_for_effect(emit_typed(graph, {.def = is_inside ? &move_op : &assign_op, .cell = cell}, inputs, {}));
}

/// Gives the node two more outputs: the decay and the term that a run of it comes to.
void pass_out(ir::Node& node, const ir::Node& move) {
  ir::Graph& graph = node.graph().root();
  const Type term_type = move.input(1)->type();
  const Type decay_type = Type::of(term_type.dtype, {});
  const auto one = [&] { return to_tensor(graph, 1, term_type.dtype); };
  const auto zeros = [&] { return full(graph, term_type.static_shape(), 0, term_type.dtype); };
  const CursorScope outside(graph, {&node.graph(), node.origin});
  if (node.is(while_op)) {
    const Tensor decay = add_loop_variable(node, one(), decay_type, [&](Tensor old) { return old * move.input(0); });
    const Tensor term =
        add_loop_variable(node, zeros(), term_type, [&](Tensor old) { return old * move.input(0) + move.input(1); });
    node.region().exit().erase_control_input(*effect_on(node.region(), move_op, move.cell));
    return move_variable(move.cell, decay, term);
  }
  for (const ir::Region& branch : node.regions) {
    const CursorScope inside(graph, {branch.graph.get(), node.origin});
    ir::Node* own = effect_on(*branch.graph, move_op, move.cell);
    for (const Tensor result : own ? own->inputs() : Tensors{one(), zeros()}) branch.graph->exit().add_input(result);
    if (own) branch.graph->exit().erase_control_input(*own);
  }
  const Tensor decay = node.add_output({decay_type});
  move_variable(move.cell, decay, node.add_output({term_type}));
}

}  // namespace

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

const ir::Node* variable_behind(Tensor read) {
  while (true) {
    const ir::Node& node = (read = outermost(read))->producer();
    if (node.is(variable_op)) return &node;
    if (!node.is(identity_op) && !node.is(cast_op) && node.def->kind != OpKind::view) return nullptr;
    read = node.input(read->index());
  }
}

bool is_frozen_norm(const Lowerer& lowerer, const Tensors& weights, Tensor mean) {
  const TrainingMode* mode = lowerer.mode();
  if (!mode) return false;
  const ir::Node* stored = variable_behind(mean);
  const auto momentum = mode->momenta.find(stored ? stored->cell.get() : nullptr);
  if (momentum != mode->momenta.end() && momentum->second == 1) return true;
  const Origin origin = origin_of(weights, *mode);
  if (origin != Origin::constants) return origin == Origin::frozen_variables;
  return stored ? mode->held.contains(stored->cell.get()) : origin_of({mean}, *mode) == Origin::constants;
}

void move_statistic(Tensor running, Tensor batch, double momentum) {
  const ir::Node* variable = variable_behind(running);
  if (!variable) return;
  ir::Graph& graph = graph_of(running);
  const Type& type = variable->output()->type();
  const DType wide = promote(type.dtype, DType::float32);
  const Tensor term = reshape(to_tensor(graph, batch, wide), type.static_shape()) * (1 - momentum);
  move_variable(variable->cell, to_tensor(graph, momentum, wide), term);
}

void pass_out_moved_statistics(ir::Node& lowered) {
  for (const ir::Region& region : lowered.regions) {
    for (ir::Node* effect : ir::Nodes(region.graph->exit().control_inputs())) pass_out_moved_statistics(*effect);
  }
  for (const ir::Region& region : lowered.regions) {
    for (const ir::Node* effect : ir::Nodes(region.graph->exit().control_inputs())) {
      if (effect->is(move_op)) pass_out(lowered, *effect);
    }
  }
}

}  // namespace regraft::ops
