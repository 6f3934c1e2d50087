// Removing the branches whose conditions are constants.
#include "edit/branches.h"

#include <algorithm>

#include "edit/bodies.h"
#include "edit/calls.h"
#include "edit/core_view.h"
#include "edit/kinds.h"
#include "edit/transaction.h"
#include "ir/order.h"
#include "regraft/message.h"

namespace regraft {
namespace {

/// Formats differ in what they take for true, so this watches which region lowering turns to.
class RegionChoice : public Lowering {
 public:
  RegionChoice(CoreView& view, const ir::Node& branch) : Lowering(view.graph()) {
    Tensors inputs;
    for (const Tensor input : branch.inputs()) inputs.push_back(input ? view.value_of(input) : input);
    try {
      Lowering::build(branch, inputs);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): that is how it ends.
    }
  }

  Tensors inline_region(const ir::Graph& region, const Tensors& /*arguments*/) override {
    taken = &region;
    fail("the region need not be built");
  }

  const ir::Graph* taken = nullptr;
};

bool is_back_edge(Tensor input) { return kind_of(input->producer()) == NodeKind::next_iteration; }

bool is_conditional_switch(const ir::Node& node) {
  return kind_of(node) == NodeKind::switch_branch && node.inputs().size() == 2 && node.output_count() == 2 &&
         std::ranges::none_of(node.input(0)->producer().inputs(), is_back_edge);
}

/// Takes out branches that are spelt as edges: a switch gives a value on one side, and whatever follows from the other
/// is dead up to a merge.
class SwitchFolder {
 public:
  explicit SwitchFolder(ir::Graph& graph) : graph_(graph) {}

  void add(ir::Node& node, bool holds) {
    taken_.push_back(node.output(holds ? 1 : 0));
    kill(node.output(holds ? 0 : 1));
  }

  /// Returns the nodes that may have served only the branches.
  ir::Nodes run() {
    while (!pending_.empty()) {
      ir::Node& node = *pending_.back();
      pending_.pop_back();
      if (dead_nodes_.contains(&node) || !dies(node)) continue;
      dead_nodes_.insert(&node);
      doomed_.push_back(&node);
      for (const Tensor output : node.outputs()) kill(output);
      std::ranges::copy(node.control_users(), std::back_inserter(pending_));
    }
    std::erase_if(merges_, [&](const ir::Node* merge) { return dead_nodes_.contains(merge); });
    for (const Tensor tensor : dead_) {
      if (ir::is_declared_output(tensor))
        fail("cannot fold the branches: the output {} is on a side not taken", tensor);
    }
    for (const ir::Node* merge : merges_) {
      if (std::ranges::count_if(merge->inputs(), [&](Tensor x) { return !dead_.contains(x); }) > 1)
        unsupported("cannot fold the branches: {} would still have several sides", merge->describe());
    }
    for (const Tensor side : taken_) {
      if (!dead_nodes_.contains(&side->producer())) skip(side, side->producer().input(0));
    }
    for (ir::Node* merge : merges_) resolve(*merge);
    ir::Nodes sources;
    for (const ir::Node* node : doomed_) std::ranges::copy(predecessors(*node), std::back_inserter(sources));
    remove_nodes(graph_, doomed_);
    return sources;
  }

 private:
  void kill(Tensor tensor) {
    if (dead_.insert(tensor).second) std::ranges::copy(tensor->users(), std::back_inserter(pending_));
  }

  bool dies(ir::Node& node) {
    if (&node == &graph_.exit()) return false;
    if (kind_of(node) != NodeKind::merge_branches) return true;
    const auto is_dead = [&](Tensor input) { return dead_.contains(input); };
    if (std::ranges::any_of(node.inputs(), is_dead) && seen_merges_.insert(&node).second) merges_.push_back(&node);
    return std::ranges::all_of(node.inputs(), [&](Tensor input) { return is_dead(input) || is_back_edge(input); });
  }

  void skip(Tensor old, Tensor value) {
    ir::Node& node = old->producer();
    for (ir::Node* after : node.control_users()) after->add_control_input(value->producer());
    ir::replace_uses(old, value);
    for (auto& [name, output] : graph_.outputs) output = output == old ? value : output;
    doomed_.push_back(&node);
  }

  void resolve(ir::Node& merge) {
    const auto live = std::ranges::find_if(merge.inputs(), [&](Tensor input) { return !dead_.contains(input); });
    if (merge.output_count() > 1 && !merge.output(1)->users().empty()) {
      const Array side = Array::scalar(static_cast<int32_t>(live - merge.inputs().begin()));
      ir::replace_uses(merge.output(1), build_in(graph_, [&] { return constant(graph_, side); }));
    }
    skip(merge.output(), *live);
  }

  ir::Graph& graph_;
  Tensors taken_;
  std::unordered_set<Tensor> dead_;
  NodeSet dead_nodes_;
  NodeSet seen_merges_;
  ir::Nodes pending_;
  ir::Nodes merges_;
  ir::Nodes doomed_;
};

/// What a folded branch brings to light waits for the next round.
int64_t fold_round(ir::Graph& graph) {
  const auto decides = [](const ir::Node* node) { return is_branch(*node) || is_conditional_switch(*node); };
  if (std::ranges::none_of(graph.nodes(), decides)) return 0;
  CoreView view(graph, CoreView::Purpose::inference);
  SwitchFolder switches(graph);
  std::unordered_set<Tensor> conditions;
  std::vector<std::pair<ir::Node*, const ir::Graph*>> choices;
  for (ir::Node* node : view.add_all()) {
    if (!decides(node)) continue;
    const Tensor condition = node->input(is_branch(*node) ? 0 : 1);
    const Tensor value = condition ? view.value_of(condition) : Tensor();
    if (!value || !value->known()) continue;
    if (!is_branch(*node)) {
      switches.add(*node, value->known().to_integers().at(0) != 0);
      Tensor original = condition;
      while (kind_of(original->producer()) == NodeKind::weight_transform) original = original->producer().input(0);
      conditions.insert(original);
    } else if (const ir::Graph* taken = RegionChoice(view, *node).taken) {
      if (taken->results().size() >= node->output_count() && taken->parameters().size() < node->inputs().size())
        choices.emplace_back(node, taken);
    }
  }
  if (!conditions.empty()) choices.clear();
  if (conditions.empty() && choices.empty()) return 0;

  ir::Nodes sources = switches.run();
  const size_t first_new = graph.id_limit();
  for (const auto& [node, region] : choices) {
    std::ranges::copy(predecessors(*node), std::back_inserter(sources));
    inline_region(*node, *region);
  }
  std::ranges::copy(graph.nodes(first_new), std::back_inserter(sources));
  std::erase_if(sources, [](const ir::Node* node) { return node->removed(); });
  sources = ir::ancestors(sources);
  std::erase_if(sources, [&](const ir::Node* node) {
    // Without outputs, nothing tells a result from a leftover.
    return node->role == ir::Role::input || (graph.outputs.empty() && !owner_of(graph) && !node->cell);
  });
  remove_unused(graph, sources);
  graph.invalidate_facts();
  publish(graph);
  return std::ssize(conditions) + std::ssize(choices);
}

}  // namespace

int64_t fold_constant_branches(ir::Graph& graph) {
  int64_t count = 0;
  for (int64_t folded = 0; (folded = fold_round(graph)) > 0;) count += folded;
  return count;
}

int64_t Graph::fold_branches() {
  check_editable(*graph_);
  open_calls(*graph_, [](const ir::Node& call) { return holds_inside(call, is_branch); });
  const BulkEdit bulk(*graph_);
  int64_t count = 0;
  for_each_graph(*graph_, [&](ir::Graph& graph) { count += fold_constant_branches(graph); });
  return count;
}

}  // namespace regraft
