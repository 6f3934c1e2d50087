#include "edit/copying.h"

#include <algorithm>

#include "autodiff/dependence.h"
#include "edit/kinds.h"
#include "edit/partial_inference.h"
#include "edit/transaction.h"
#include "ir/emit.h"
#include "ir/lookup.h"
#include "ir/order.h"
#include "ops/lowering.h"
#include "regraft/graph.h"
#include "regraft/message.h"
#include "regraft/ops.h"

namespace regraft {
namespace {

/// A loop with back edges, or a list that changes in place, is held together by more than data flow, so a part of one
/// cannot be copied.
bool is_inseparable(const ir::Node* node) {
  return is_kind(*node, {NodeKind::enter_loop, NodeKind::exit_loop, NodeKind::next_iteration, NodeKind::list_resource});
}

bool is_shareable(const ir::Node* node) {
  return kind_of(*node) == NodeKind::variable || (node->role != ir::Role::computed && node->control_inputs().empty());
}

/// The nodes on the paths to the targets from the replaced tensors, and from `others`, in the graph's order. A body
/// cannot capture a tensor that may be dead, so it gets the whole of any branch that is spelt as edges.
ir::Nodes nodes_between(const TensorSet& replaced, const Tensors& targets, bool for_body,
                        const TensorSet& others = {}) {
  ir::Nodes roots;
  for (const Tensor target : targets) {
    if (!replaced.contains(target)) roots.push_back(&target->producer());
  }
  const ir::Nodes upstream = ir::ancestors(roots, replaced);
  const WalkOptions bounds{
      .within = std::vector<Node>(upstream.begin(), upstream.end()), .control_edges = true, .bodies = false};
  std::vector<Fetch> seeds(replaced.begin(), replaced.end());
  seeds.insert(seeds.end(), others.begin(), others.end());
  const auto after_seeds = [&] {
    ir::Nodes nodes;
    for (const Node node : forward_walk(seeds, bounds)) nodes.push_back(node.operator->());
    return nodes;
  };
  const auto is_flow = [&](const ir::Node* node) {
    return is_inseparable(node) || (for_body && is_kind(*node, {NodeKind::switch_branch, NodeKind::merge_branches}));
  };
  ir::Nodes nodes = after_seeds();
  if (std::ranges::none_of(nodes, is_flow)) return nodes;

  // What only leads into the flow stays shared, since it may be fed, as a recurrent network's first state is.
  for (ir::Node* node : ir::ancestors(nodes, replaced)) {
    if (!is_flow(node)) continue;
    seeds.emplace_back(Node(node));
    if (kind_of(*node) != NodeKind::switch_branch) continue;
    // The switches of a branch must be seen to read one condition, through whatever identities.
    for (Tensor condition = node->inputs().back();
         !replaced.contains(condition) && kind_of(condition->producer()) == NodeKind::weight_transform;
         condition = condition->producer().input(0))
      seeds.emplace_back(Node(&condition->producer()));
  }
  nodes = after_seeds();
  std::erase_if(nodes, is_shareable);
  std::ranges::sort(nodes, {}, &ir::Node::id);
  return nodes;
}

/// A derivative sees only the paths in its own region, so a body that gets one needs all that lies after its xs.
ir::Nodes with_differentiated_paths(ir::Nodes nodes, const TensorSet& replaced, const Tensors& targets) {
  TensorSet xs;
  while (true) {
    const size_t known = xs.size();
    xs.merge(gradient_targets_in(nodes));
    if (xs.size() == known) return nodes;
    nodes = nodes_between(replaced, targets, true, xs);
  }
}

/// `copy_with`, for the body of a loop or a branch that is being built. That captures what the copies share.
Tensors copy_into_body(ir::Graph& body, const Tensors& targets, const ir::Nodes& nodes, ir::TensorMap stand_ins,
                       const std::string& prefix) {
  const auto inside = [&](Tensor value) { return &value->graph() == &body ? value : body.builder->capture(value); };
  const std::unordered_set<const ir::Node*> copied(nodes.begin(), nodes.end());
  ir::TensorMap mapping;
  for (const ir::Node* node : nodes) {
    for (const Tensor input : node->inputs()) {
      if (!input || mapping.contains(input) || (copied.contains(&input->producer()) && !stand_ins.contains(input)))
        continue;
      mapping[input] = kept_apart(input, inside(stand_ins.contains(input) ? stand_ins.at(input) : input));
    }
  }
  // A body has no inference of its own.
  if (!nodes.empty()) PartialInference(transplant_scoped(nodes, body, mapping, prefix)).adopt();
  stand_ins.merge(mapping);
  Tensors results;
  for (const Tensor target : targets) results.push_back(stand_ins.contains(target) ? stand_ins.at(target) : target);
  return results;
}

}  // namespace

ir::Nodes transplant_scoped(const ir::Nodes& nodes, ir::Graph& target, ir::TensorMap& mapping,
                            const std::string& prefix) {
  const bool repeats = std::ranges::any_of(
      nodes, [&](const ir::Node* node) { return node->dialect && target.find_node(prefix + node->name()); });
  const std::string attribute_prefix = repeats ? text("{}graft_{}/", prefix, target.id_limit()) : prefix;
  ir::Nodes copies = ir::transplant(nodes, target, mapping, prefix);
  for (ir::Node* copy : copies) {
    if (copy->dialect && !attribute_prefix.empty()) copy->dialect->rescope(*copy, attribute_prefix);
  }
  return copies;
}

Tensor kept_apart(Tensor original, Tensor stand_in) {
  return is_differentiated_against(original) ? ops::identity(stand_in) : stand_in;
}

Tensors Graph::copy_with(const Tensors& targets, const std::vector<std::pair<Tensor, Tensor>>& replacements,
                         const std::string& scope) {
  ir::Graph* body = graph_->cursor.region;
  for (const Tensor target : targets) ir::check_member(*graph_, target);
  std::unordered_set<Tensor> replaced;
  for (const auto& [old, replacement] : replacements) {
    ir::check_member(*graph_, old);
    // A body's builder decides which of the regions around it a tensor may come from.
    check_stand_in(body && &graph_of(replacement) == graph_.get() ? replacement->graph() : *graph_, old, replacement);
    if (!replaced.insert(old).second) fail("{} is replaced twice", old);
  }
  const ir::Nodes nodes = nodes_between(replaced, targets, body != nullptr);
  if (nodes.empty() && std::ranges::none_of(targets, [&](Tensor target) { return replaced.contains(target); }))
    fail("none of the targets is computed from a tensor that is replaced");
  if (body) {
    return copy_into_body(*body, targets, with_differentiated_paths(nodes, replaced, targets),
                          {replacements.begin(), replacements.end()}, ir::prefix_of(scope));
  }

  Transaction edit(*graph_);
  // The copies start out reading what the originals read, so that the change is checked like any other.
  const std::unordered_set<const ir::Node*> copied(nodes.begin(), nodes.end());
  ir::TensorMap mapping;
  for (const Tensor old : replaced) mapping[old] = old;
  for (const ir::Node* node : nodes) {
    for (const Tensor input : node->inputs()) {
      if (input && !copied.contains(&input->producer())) mapping[input] = input;
    }
  }
  ir::TensorMap stand_ins;
  for (const auto& [old, replacement] : replacements) stand_ins[old] = kept_apart(old, replacement);
  const ir::Nodes copies = transplant_scoped(nodes, *graph_, mapping, ir::prefix_of(scope));
  infer_added(copies);
  for (size_t i = 0; i < nodes.size(); ++i) {
    for (ir::Node* before : nodes[i]->control_inputs()) {
      if (!copied.contains(before)) copies[i]->add_control_input(*before);
    }
  }
  for (ir::Node* copy : copies) {
    for (size_t i = 0; i < copy->inputs().size(); ++i) {
      if (replaced.contains(copy->input(i))) edit.set_input(*copy, i, stand_ins.at(copy->input(i)));
    }
  }
  edit.commit("cannot copy with these replacements");

  for (const auto& [old, replacement] : replacements) mapping[old] = replacement;
  Tensors results;
  for (const Tensor target : targets) results.push_back(mapping.contains(target) ? mapping.at(target) : target);
  return results;
}

}  // namespace regraft
