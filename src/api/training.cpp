#include "api/training.h"

#include <algorithm>

#include "api/lowered.h"
#include "api/named.h"
#include "core/state.h"
#include "core/training.h"
#include "graph/lookup.h"
#include "graph/order.h"
#include "onnx/training.h"
#include "tf/events.h"
#include "tf/training.h"
#include "transform/lower.h"

namespace regraft {
namespace {

/// What a lowered graph does with one variable.
struct Access {
  Tensors reads;
  Tensor next;
};

std::unordered_map<const Cell*, Access> accesses_in(const ir::Graph& lowered) {
  std::unordered_map<const Cell*, Access> accesses;
  for (const ir::Node* node : ir::live_nodes(lowered)) {
    if (node->is(variable_op)) accesses[node->cell.get()].reads.push_back(node->output());
    if (node->is(ops::assign_op)) accesses[node->cell.get()].next = node->input(0);
  }
  return accesses;
}

}  // namespace

StoredNames::StoredNames(const ir::Graph& graph) {
  for (const auto& [name, tensor] : graph.aliases()) aliases_.emplace(tensor, name);
}

const std::string& StoredNames::operator[](Tensor stored) const {
  const auto alias = aliases_.find(stored);
  return alias == aliases_.end() ? stored->name() : alias->second;
}

NamedTensors variables_of(const ir::Graph& graph) {
  const StoredNames names(graph);
  NamedTensors variables;
  for (const ir::Node* node : graph.nodes()) {
    if (node->cell && node->role != ir::Role::constant) variables.emplace_back(names[node->output()], node->output());
  }
  return variables;
}

void make_variable(ir::Node& stored, ir::Role role) {
  if (stored.role != ir::Role::constant) return;
  stored.role = role;
  if (stored.is(constant_op)) {
    stored.def = &variable_op;
    stored.op = variable_op.name;
  }
  stored.graph().note_edit();
  stored.graph().invalidate_facts();
}

void hand_mode_to_runs(ir::Graph& graph) {
  for (ir::Node* node : graph.nodes()) {
    if (onnx::release_training_mode(*node)) graph.note_edit();
    for (ir::Node* statistic : tf::stored_statistics(*node)) make_variable(*statistic, ir::Role::state);
  }
}

RunSnapshot snapshot_run(const ir::Graph& graph, const Tensors& feeds, const Tensors& fetches, ir::Nodes targets,
                         bool training) {
  std::shared_ptr<ir::Graph> snapshot = ir::snapshot(graph, feeds, fetches, targets);
  training |= ops::has_step_in_training_mode(*snapshot);
  if (const ir::Nodes updates = training ? tf::statistic_updates(graph, *snapshot) : ir::Nodes(); !updates.empty()) {
    targets.insert(targets.end(), updates.begin(), updates.end());
    snapshot = ir::snapshot(graph, feeds, fetches, targets);
  }
  restructure(*snapshot);
  return {snapshot, training};
}

NamedTensors inputs_needed_by(const ir::Graph& graph, const ir::Nodes& roots) {
  ir::Nodes nodes = ir::ancestors(roots);
  std::ranges::sort(nodes, {}, &ir::Node::id);
  NamedTensors inputs;
  for (const ir::Node* node : nodes) {
    if (node->role == ir::Role::input) inputs.emplace_back(name_among(graph.inputs, node->output()), node->output());
  }
  return inputs;
}

ScalarLog open_scalar_log(const std::string& folder, int64_t first_step) {
  return std::bind_front(&tf::ScalarLog::add, std::make_shared<tf::ScalarLog>(folder, first_step));
}

Graph stateless_step(ir::Graph& graph, ir::Node& step, const NamedTensors& outputs, bool shares_all) {
  ir::check_member(graph, step);
  ir::Nodes roots = {&step};
  Tensors fetches;
  std::vector<std::string> output_names;
  for (const auto& [name, output] : outputs) {
    ir::check_member(graph, output);
    roots.push_back(&fetches.emplace_back(output)->producer());
    output_names.push_back(name);
  }
  Tensors feeds;
  std::vector<Facts> facts;
  std::vector<std::pair<std::string, Type>> inputs;
  for (const auto& [name, input] : inputs_needed_by(graph, roots)) {
    feeds.push_back(input);
    facts.push_back(facts_for(inputs.emplace_back(name, input->declared).second));
  }
  const auto [snapshot, training] = snapshot_run(graph, feeds, fetches, {&step}, false);
  const std::shared_ptr<ir::Graph> lowered = lower(*snapshot, facts, {.training = training}).graph;

  auto accesses = accesses_in(*lowered);
  std::vector<std::pair<Tensor, Tensor>> replacements;
  for (const auto& [name, variable] : variables_of(graph)) {
    const Cell* cell = variable->producer().cell.get();
    const auto access = accesses.extract(cell);
    if (!access || (!access.mapped().next && !shares_all)) continue;
    const Tensor parameter =
        lowered->add_parameter(facts_for(inputs.emplace_back(name, Type::of(cell->read())).second));
    for (const Tensor read : access.mapped().reads) replacements.emplace_back(read, parameter);
    if (!access.mapped().next) continue;
    lowered->exit().add_input(access.mapped().next);
    output_names.push_back(std::string(ops::kNextPrefix) + name);
  }
  if (output_names.size() == outputs.size()) fail("{} changes no variable, so it is not a step", step.describe());
  for (const auto& [read, parameter] : replacements) ir::replace_uses(read, parameter);
  return graph_from_lowered(lowered, graph, inputs, output_names);
}

Graph Graph::extract_step(Node step, const NamedTensors& outputs) const {
  return stateless_step(*graph_, *step.operator->(), outputs, false);
}

std::optional<Node> Graph::training_step() const {
  ir::Node* step = ops::own_step(*graph_);
  return step ? std::optional(Node(step)) : std::nullopt;
}

void Graph::set_training_step(const std::optional<Node>& step, const Tensors& reported) {
  if (step) ir::check_member(*graph_, *step->operator->());
  for (const Tensor tensor : reported) ir::check_member(*graph_, tensor);
  if (ir::Node* old = ops::own_step(*graph_)) {
    old->params = ops::Step{.only_groups = true};
    graph_->name_after(*old, "step");
  }
  if (step) ops::declare_own_step(*graph_, reported, {step->operator->()});
}

}  // namespace regraft
