#include "api/training.h"

#include <algorithm>

#include "edit/calls.h"
#include "edit/lowered.h"
#include "formats/onnx/merged.h"
#include "formats/onnx/training.h"
#include "formats/tf/events.h"
#include "formats/tf/nodes.h"
#include "formats/tf/norms.h"
#include "formats/tf/training.h"
#include "formats/tf/training_function.h"
#include "ir/calls.h"
#include "ir/copy.h"
#include "ir/lookup.h"
#include "ir/order.h"
#include "nn/regularization.h"
#include "ops/state.h"
#include "ops/training.h"
#include "passes/lower.h"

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

bool is_optimizers_step(const ir::Node* node) {
  return node->is(ops::step_op) && !node->params.as<ops::Step>().only_groups;
}

/// Processes that train together fetch a step's gradients in one run, and the step in the next.
ir::Nodes steps_served_by(const Tensors& fetches, const ir::Nodes& targets) {
  ir::Nodes steps = ir::ancestors(targets);
  for (const Tensor fetch : fetches) steps.insert(steps.end(), fetch->users().begin(), fetch->users().end());
  std::erase_if(steps, std::not_fn(is_optimizers_step));
  std::ranges::sort(steps);
  steps.erase(std::unique(steps.begin(), steps.end()), steps.end());
  return steps;
}

TrainingMode mode_for(const ir::Graph& graph, const ir::Nodes& steps) {
  TrainingMode mode;
  for (const ir::Node* node : steps.empty() ? graph.nodes() : ir::ancestors(steps)) {
    if (steps.empty() && node->role == ir::Role::weight) mode.trained.insert(node->cell.get());
    if (!steps.empty() && node->is(ops::assign_op)) mode.trained.insert(node->input(0)->producer().cell.get());
  }
  for (const ir::Node* step : steps) {
    for (const ir::Node* held : step->control_inputs()) mode.held.insert(held->cell.get());
  }
  mode.trained.erase(nullptr);
  for (const ir::Node* node : graph.nodes()) {
    if (const std::optional<double> momentum = ops::recorded_momentum(*node); momentum && node->cell)
      mode.momenta[node->cell.get()] = *momentum;
  }
  tf::describe_norms(graph, mode);
  return mode;
}

/// Restructures the snapshot, and leaves out what its files would store in the statistics of frozen norms.
void restructure_for(TrainingMode& mode, ir::Graph& snapshot) {
  std::unordered_set<const Cell*> kept;
  for (const auto& [weight, statistics] : mode.frozen_statistics)
    kept.insert({statistics.mean.get(), statistics.variance.get()});
  const size_t first_new = snapshot.id_limit();
  restructure(snapshot);
  for (ir::Node* node : snapshot.nodes(first_new)) {
    if (!node->is(ops::assign_op)) continue;
    const Cell* cell = *mode.updated_by_file.insert(node->input(0)->producer().cell.get()).first;
    if (kept.contains(cell)) snapshot.exit().erase_control_input(*node);
  }
}

struct Feeding {
  Tensors tensors;
  std::vector<Facts> facts;
  std::vector<std::pair<std::string, Type>> inputs;
};

/// All the inputs that the nodes need, with the types that they declare.
Feeding feeding_for(const ir::Graph& graph, const ir::Nodes& roots) {
  Feeding feeding;
  for (const auto& [name, input] : inputs_needed_by(graph, roots)) {
    feeding.tensors.push_back(input);
    feeding.facts.push_back(facts_for(feeding.inputs.emplace_back(name, input->declared).second));
  }
  return feeding;
}

}  // namespace

std::unordered_map<std::string, std::string> unstored_variables(const ir::Graph& graph) {
  const StoredNames names(graph);
  std::unordered_map<std::string, std::string> sources;
  for (const auto& [variable, source] : onnx::restored_parameters(graph))
    sources[names[variable]] = source ? names[source] : "";
  for (const auto& [name, variable] : variables_of(graph)) {
    // Those of a frozen graph's batch normalisations.
    if (tf::is_op(variable->producer(), "Const") && variable->producer().cell->read().rank() == 1) sources[name] = "";
  }
  return sources;
}

void untie_weights(ir::Graph& graph, const std::function<bool(const std::string&)>& is_apart) {
  for (const Tensor tied : onnx::tied_transposes(graph)) {
    if (!is_apart(tied->name())) continue;
    const Tensor source = tied->producer().input(0);
    if (std::ranges::any_of(source->users(), [](const ir::Node* user) { return user->is(ops::assign_op); })) {
      fail(
          "it holds {} apart from {}, which the step trains as one weight; call load_checkpoint before making the step",
          quote(tied->name()), quote(source->name()));
    }
    onnx::untie(tied);
  }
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
  }
}

RunSnapshot snapshot_run(const ir::Graph& graph, const Tensors& feeds, const Tensors& fetches, ir::Nodes targets,
                         bool training, const Tensors& kept) {
  std::shared_ptr<ir::Graph> snapshot = ir::snapshot(graph, feeds, fetches, targets);
  training |= ops::has_step_in_training_mode(*snapshot);
  if (const ir::Nodes updates = training ? tf::statistic_updates(graph, *snapshot) : ir::Nodes(); !updates.empty()) {
    targets.insert(targets.end(), updates.begin(), updates.end());
    snapshot = ir::snapshot(graph, feeds, fetches, targets);
  }
  std::unordered_set<Tensor> wanted;
  for (const ir::Node* node : kept.empty() ? ir::Nodes() : snapshot->nodes()) {
    std::ranges::copy_if(node->outputs(), std::inserter(wanted, wanted.end()),
                         [&](Tensor copy) { return std::ranges::count(kept, copy->source) > 0; });
  }
  shed_strings(*snapshot);
  ir::close_calls(*snapshot, wanted);
  tf::use_saved_functions(graph, *snapshot, training);
  if (!training) {
    restructure(*snapshot);
    return {snapshot, nullptr};
  }
  const auto mode = std::make_shared<TrainingMode>(mode_for(graph, steps_served_by(fetches, targets)));
  restructure_for(*mode, *snapshot);
  return {snapshot, mode};
}

std::vector<std::string> training_notes(const Graph& graph, Node step, bool training) {
  const ir::Graph& source = *graph.operator->();
  ir::check_member(source, *step.operator->());
  const Feeding feeding = feeding_for(source, {step.operator->()});
  std::vector<std::string> notes;
  const auto add = [&](const std::string& note) {
    if (std::ranges::count(notes, note) == 0) notes.push_back(note);
  };
  try {
    const RunSnapshot run = snapshot_run(source, feeding.tensors, {}, {step.operator->()}, training);
    const ir::Nodes nodes = ir::ancestors({step.operator->()});
    for (const ir::Node* node : nodes) {
      if (node->dialect && node->attrs.contains(ops::kLostTermsAttribute))
        add(text("{} was converted from a model with regularisers, constraints or gradient rules, which are left out",
                 node->dialect->file()));
    }
    std::ranges::for_each(tf::notes_on_open_calls(*run.graph, run.training != nullptr), add);
    if (!run.training) return notes;
    std::ranges::for_each(onnx::training_notes(nodes), add);
    std::ranges::for_each(tf::training_notes(nodes), add);
    lower(*run.graph, feeding.facts, {.training = run.training, .note = add});
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a run knows more of its inputs, and reports its own faults.
  }
  return notes;
}

std::shared_ptr<ir::Graph> try_lower(const ir::Graph& graph, const Tensors& tensors, const ir::Nodes& targets,
                                     bool training) {
  ir::Nodes roots = targets;
  for (const Tensor tensor : tensors) roots.push_back(&tensor->producer());
  const Feeding feeding = feeding_for(graph, roots);
  try {
    const RunSnapshot run = snapshot_run(graph, feeding.tensors, tensors, targets, training);
    return lower(*run.graph, feeding.facts, {.training = run.training}).graph;
  } catch (const Error&) {
    return nullptr;
  }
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
  auto [feeds, facts, inputs] = feeding_for(graph, roots);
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
