// A cond has no frame, and its nodes need not lie together: TensorFlow's gradient of a branch reads what the branch
// computed. So the nodes under one selector may make up several Ifs, and an earlier one then gives a later one values
// that exist on only one of its sides.
#include <algorithm>
#include <compare>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "formats/tf/flow/outline.h"
#include "formats/tf/flow/passes.h"
#include "formats/tf/nodes.h"
#include "ir/graph.h"
#include "ir/order.h"
#include "ops/control_flow.h"
#include "regraft/message.h"

namespace regraft::tf {
namespace {

/// What Switches choose by: a predicate, or with more than two sides an index.
struct Selector {
  Tensor value;
  /// The first Switch on it.
  const ir::Node* first_switch;
};

/// That a selector chooses one side. Selectors are numbered so that one computed inside a branch comes after that
/// branch's own.
struct Condition {
  size_t selector;
  size_t side;
  auto operator<=>(const Condition&) const = default;
};

/// All that must hold for a tensor not to be dead, outermost first.
using Guard = std::vector<Condition>;

/// Under which conditions each node of a graph without frames is run.
class Guards {
 public:
  explicit Guards(ir::Graph& graph);

  const Selector& selector(size_t number) const { return selectors_[number]; }
  Guard of(Tensor tensor) const;

  /// The branch in which a node has to be computed. Constants and copies, which do no harm when they are dead, are
  /// kept as far outside as their inputs allow.
  const Guard& place(const ir::Node& node) const { return places_[node.id()]; }

  /// How a Merge chooses.
  struct Join {
    size_t selector;
    /// The side of each input.
    std::vector<size_t> sides;
  };
  /// Null unless the node is a Merge of several inputs.
  const Join* join(const ir::Node& node) const;

 private:
  void add(ir::Node& node);
  Guard add_merge(const ir::Node& merge);

  std::vector<Selector> selectors_;
  std::unordered_map<Tensor, size_t> selector_numbers_;
  std::unordered_map<const ir::Node*, size_t> selector_of_switch_;
  std::unordered_map<const ir::Node*, Join> joins_;
  std::vector<Guard> guards_;
  std::vector<Guard> places_;
};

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

struct Side {
  int64_t number;
  int64_t count;
  bool operator==(const Side&) const = default;
  Attributes describe() const { return {{"side", number}}; }
};

/// (value, selector): gives a value that is fetched from inside a branch, and fails if the branch is not taken.
constinit const OpDef taken_op{
    .name = "taken",
    .kind = OpKind::structural,
    .expand = [](const ir::Node& node, const Tensors& inputs, Lowerer&) -> Tensors {
      const Side side = node.params.as<Side>();
      const Tensor index = ops::cast(inputs[1], DType::int64);
      const Tensor taken =
          ops::equal(ops::where(index < 0, side.count - 1, ops::minimum(index, side.count - 1)), side.number);
      return {ops::require(inputs[0], taken, "this has no value, since it lies in a branch that is not taken")};
    },
};

/// The nodes that make up one If.
struct Group {
  size_t selector;
  ir::Nodes merges = {};
  ir::Nodes members = {};
};

/// Splits the nodes that lie `depth` branches deep or deeper into groups, so that no path leaves a group and comes
/// back. It works from the last node to the first, which leaves a node out of a group until that is the first to need
/// it.
class Grouping {
 public:
  Grouping(const Guards& guards, const ir::Nodes& nodes, size_t depth) : guards_(guards), depth_(depth) {
    for (const ir::Node* node : nodes) readers_left_[node] = 0;
    for (const ir::Node* node : nodes) {
      for (const ir::Node* before : predecessors(*node)) {
        if (readers_left_.contains(before)) ++readers_left_[before];
      }
    }
    for (ir::Node* node : nodes) {
      if (readers_left_[node] == 0) mark_ready(*node);
    }
    while (!plain_.empty() || !waiting_.empty()) plain_.empty() ? take_group() : take_plain();
  }

  /// Last first.
  std::vector<Group> groups;

 private:
  bool is_member(const ir::Node& node) const { return guards_.place(node).size() > depth_; }

  size_t selector_of(const ir::Node& node) const {
    return is_member(node) ? guards_.place(node)[depth_].selector : guards_.join(node)->selector;
  }

  void mark_ready(ir::Node& node) { (is_member(node) || guards_.join(node) ? waiting_ : plain_).push_back(&node); }

  void release(const ir::Node& node) {
    for (ir::Node* before : predecessors(node)) {
      if (readers_left_.contains(before) && --readers_left_[before] == 0) mark_ready(*before);
    }
  }

  void take_plain() {
    const ir::Node& node = *plain_.back();
    plain_.pop_back();
    release(node);
  }

  void take_group() {
    Group group{selector_of(*std::ranges::max(waiting_, {}, &ir::Node::position))};
    // A Merge that only becomes ready on the way is read by this group, so it belongs to an earlier one.
    const size_t ready_at_start = waiting_.size();
    for (size_t i = 0; i < waiting_.size(); ++i) {
      ir::Node& node = *waiting_[i];
      if (selector_of(node) != group.selector || (!is_member(node) && i >= ready_at_start)) continue;
      (is_member(node) ? group.members : group.merges).push_back(&node);
      waiting_[i] = nullptr;
      release(node);
    }
    std::erase(waiting_, nullptr);
    groups.push_back(std::move(group));
  }

  const Guards& guards_;
  size_t depth_;
  std::unordered_map<const ir::Node*, size_t> readers_left_;
  ir::Nodes plain_;
  ir::Nodes waiting_;
};

class Branches {
 public:
  explicit Branches(ir::Graph& graph) : graph_(graph), guards_(graph) {}

  void fold() {
    const ir::Nodes nodes = graph_.nodes();
    for (size_t i = 0; i < graph_.results().size(); ++i) check_taken(i);
    for (ir::Node* node : nodes) {
      if (!is_switch(*node) || node->inputs().size() != 2) continue;
      node->add_control_input(node->input(1)->producer());
      node->erase_input(1);
    }
    fold(nodes, 0);
  }

 private:
  void check_taken(size_t result) {
    const Tensor value = graph_.results()[result];
    for (const Condition& condition : guards_.of(value)) {
      const Selector& selector = guards_.selector(condition.selector);
      const Side side{static_cast<int64_t>(condition.side),
                      static_cast<int64_t>(selector.first_switch->output_count())};
      ir::Node& check = graph_.add({.op = std::string(taken_op.name), .def = &taken_op, .params = side},
                                   {graph_.results()[result], selector.value}, 1);
      check.origin = std::make_shared<const std::string>(value->producer().describe());
      graph_.exit().set_input(result, check.output());
    }
  }

  /// Returns the nodes that are left in place of `nodes`.
  ir::Nodes fold(ir::Nodes nodes, size_t depth) {
    // Later groups go first, so that an earlier one sees all that is needed of it.
    const Grouping grouping(guards_, nodes, depth);
    for (const Group& group : grouping.groups) {
      std::vector<ir::Nodes> sides(guards_.selector(group.selector).first_switch->output_count());
      for (ir::Node* node : group.members) sides[guards_.place(*node)[depth].side].push_back(node);
      for (ir::Nodes& side : sides) side = fold(side, depth + 1);
      nodes.push_back(&make_choice(group, sides));
    }
    std::erase_if(nodes, [](const ir::Node* node) { return node->removed(); });
    return nodes;
  }

  ir::Node& make_choice(const Group& group, const std::vector<ir::Nodes>& sides) {
    const Selector& selector = guards_.selector(group.selector);
    const bool is_case = selector.first_switch->op == "_SwitchN";
    Outline outline(is_case ? std::vector<std::string>(sides.size(), "branches")
                            : std::vector<std::string>{"else_branch", "then_branch"});
    for (size_t side = 0; side < sides.size(); ++side) outline.move(side, sides[side]);

    // What the If's outputs replace. A Merge itself stays, and reads the If.
    Tensors replaced;
    std::vector<size_t> merged;
    for (ir::Node* merge : group.merges) {
      merged.push_back(replaced.size());
      join_sides(*merge, outline, replaced);
    }
    for (size_t side = 0; side < sides.size(); ++side) {
      for (const Tensor value : read_outside(sides[side])) {
        for (size_t other = 0; other < sides.size(); ++other) {
          ir::Graph& branch = outline.region(other);
          const ir::Operation absent{.op = "FakeParam", .dialect = selector.first_switch->dialect};
          branch.exit().add_input(other == side ? outline.inner(side, value) : branch.add(absent, {}, 1).output());
        }
        replaced.push_back(value);
      }
    }
    const ir::Node& like = group.merges.empty() ? *selector.first_switch : *group.merges.front();
    ir::Node& choice = outline.finish(is_case ? "Case" : "If", like, {selector.value}, replaced);
    for (size_t i = 0; i < merged.size(); ++i) group.merges[i]->add_input(choice.output(merged[i]));
    return choice;
  }

  /// Makes each branch give its input of the Merge, and that input's position if it is asked for.
  void join_sides(ir::Node& merge, Outline& outline, Tensors& replaced) const {
    const bool wants_position = !merge.output(1)->users().empty();
    for (size_t i = 0; i < merge.inputs().size(); ++i) {
      const size_t side = guards_.join(merge)->sides[i];
      ir::Graph& branch = outline.region(side);
      branch.exit().add_input(outline.inner(side, merge.input(i)));
      if (!wants_position) continue;
      const auto position = std::make_shared<Cell>(Array::scalar(static_cast<int32_t>(i)));
      const ir::Operation constant{
          .op = "Const", .dialect = merge.dialect, .role = ir::Role::constant, .cell = position};
      branch.exit().add_input(branch.add(constant, {}, 1).output());
    }
    erase_inputs(merge);
    replaced.emplace_back();
    if (wants_position) replaced.push_back(merge.output(1));
  }

  static Tensors read_outside(const ir::Nodes& nodes) {
    const std::unordered_set<const ir::Node*> inside(nodes.begin(), nodes.end());
    const auto is_outside = [&](const ir::Node* user) { return !inside.contains(user); };
    Tensors values;
    for (const ir::Node* node : nodes) {
      for (const Tensor output : node->outputs()) {
        if (std::ranges::any_of(output->users(), is_outside)) values.push_back(output);
      }
    }
    return values;
  }

  ir::Graph& graph_;
  const Guards guards_;
};

}  // namespace

void fold_branches(ir::Graph& graph) {
  const auto branches = [](const ir::Node* node) {
    return (is_switch(*node) || is_merge(*node)) && !is_identity(*node);
  };
  if (std::ranges::any_of(graph.nodes(), branches)) Branches(graph).fold();
}

}  // namespace regraft::tf
