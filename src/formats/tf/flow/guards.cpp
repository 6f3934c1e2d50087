#include "formats/tf/flow/guards.h"

#include <algorithm>

#include "formats/tf/flow/outline.h"
#include "formats/tf/nodes.h"
#include "ir/order.h"
#include "regraft/message.h"

namespace regraft::tf {
namespace {

[[noreturn]] void malformed_branch(const ir::Node& node, std::string_view reason) {
  fail("{}: the branch is malformed: {}", node.describe(), reason);
}

void include(Guard& guard, const Guard& more) {
  if (more.empty() || guard == more) return;
  Guard both;
  std::ranges::set_union(guard, more, back_inserter(both));
  guard = std::move(both);
}

Guard without(const Guard& guard, const Guard& removed) {
  Guard rest;
  std::ranges::set_difference(guard, removed, back_inserter(rest));
  return rest;
}

/// Unlike `original_of`, this stops at a Switch: a branch on the predicate of the one around it is a new branch.
Tensor skip_plain_identities(Tensor tensor) {
  while (is_op(tensor->producer(), "Identity") && is_identity(tensor->producer())) tensor = tensor->producer().input(0);
  return tensor;
}

}  // namespace

Guards::Guards(ir::Graph& graph) : guards_(graph.id_limit()), places_(graph.id_limit()) {
  for (ir::Node* node : ir::ancestors(graph.nodes())) add(*node);
}

Guard Guards::of(Tensor tensor) const {
  Guard guard = guards_[tensor->producer().id()];
  if (const auto found = selector_of_switch_.find(&tensor->producer()); found != selector_of_switch_.end()) {
    include(guard, {{found->second, static_cast<size_t>(tensor->index())}});
  }
  return guard;
}

const Guards::Join* Guards::join(const ir::Node& node) const {
  const auto found = joins_.find(&node);
  return found == joins_.end() ? nullptr : &found->second;
}

void Guards::add(ir::Node& node) {
  Guard& guard = guards_[node.id()];
  if (is_merge(node) && node.inputs().size() > 1) {
    places_[node.id()] = guard = add_merge(node);
    return;
  }
  // These run even if what they wait for is dead.
  const bool ignores_control = is_merge(node) || is_op(node, "ControlTrigger");
  for (const Tensor input : node.inputs()) {
    if (input && !of(input).empty() && refuse_gradient(node, input, "a branch")) break;
  }
  for (const Tensor input : node.inputs()) include(guard, input ? of(input) : Guard());
  for (const ir::Node* before : node.control_inputs())
    include(guard, ignores_control ? Guard() : guards_[before->id()]);
  if (std::ranges::adjacent_find(guard, {}, &Condition::selector) != guard.end()) {
    malformed_branch(node, "this node reads both sides of a Switch, so it can never run");
  }

  if (is_switch(node) && node.inputs().size() == 2) {
    const Tensor value = skip_plain_identities(node.input(1));
    const auto [entry, added] = selector_numbers_.emplace(value, selectors_.size());
    if (added) selectors_.push_back({value, &node});
    if (selectors_[entry->second].first_switch->output_count() != node.output_count()) {
      malformed_branch(node, "another Switch on the same value has a different number of sides");
    }
    selector_of_switch_.emplace(&node, entry->second);
  }

  if (is_switch(node) || is_identity(node) || node.role != ir::Role::computed) {
    Guard inputs;
    for (const ir::Node* before : predecessors(node)) include(inputs, place(*before));
    std::ranges::set_intersection(inputs, guard, back_inserter(places_[node.id()]));
  } else {
    places_[node.id()] = guard;
  }
}

/// An input without any guard has been fed or replaced, and stands for the side that no other input has.
Guard Guards::add_merge(const ir::Node& merge) {
  constexpr std::string_view kReason = "the inputs of this Merge are not the sides of one Switch";
  std::vector<Guard> guards;
  for (const Tensor input : merge.inputs()) guards.push_back(of(input));
  Guard common = std::ranges::max(guards, {}, &Guard::size);
  if (common.empty()) malformed_branch(merge, kReason);
  Condition choice = common.back();
  for (const Guard& guard : guards) {
    const Guard differing = without(common, guard);
    if (!guard.empty() && !differing.empty()) choice = differing.front();
  }
  std::erase(common, choice);

  Join join{choice.selector, {}};
  std::vector<size_t> missing(selectors_[choice.selector].first_switch->output_count());
  for (size_t side = 0; side < missing.size(); ++side) missing[side] = side;
  if (missing.size() != guards.size()) malformed_branch(merge, kReason);
  for (const Guard& guard : guards) {
    const Guard own = without(guard, common);
    const bool is_side = own.size() == 1 && own[0].selector == choice.selector && guard.size() == common.size() + 1;
    if (!guard.empty() && (!is_side || std::erase(missing, own[0].side) == 0)) malformed_branch(merge, kReason);
    join.sides.push_back(guard.empty() ? guards.size() : own[0].side);
  }
  if (missing.size() > 1) malformed_branch(merge, kReason);
  if (!missing.empty()) std::ranges::replace(join.sides, guards.size(), missing[0]);
  joins_.emplace(&merge, std::move(join));
  return common;
}

}  // namespace regraft::tf
