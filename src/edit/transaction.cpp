#include "edit/transaction.h"

#include <algorithm>

#include "autodiff/gradient.h"
#include "edit/drafts.h"
#include "edit/kinds.h"
#include "edit/partial_inference.h"
#include "ir/calls.h"
#include "ir/lookup.h"
#include "ir/order.h"
#include "ops/shape.h"
#include "regraft/message.h"

namespace regraft {
namespace {

bool say_the_same(const Facts& a, const Facts& b) {
  return alike(a.type, b.type) && !a.known && !b.known && !a.elements && !b.elements;
}

/// Symbols are made anew by each inference, so only the static sizes can be compared.
bool have_same_static_sizes(const Type& a, const Type& b) {
  if (!a.shape || !b.shape) return a.shape.has_value() == b.shape.has_value();
  return std::ranges::equal(*a.shape, *b.shape,
                            [](const Dim& x, const Dim& y) { return x == y || (!x.is_static() && !y.is_static()); });
}

bool is_fault(const std::shared_ptr<const Error>& failure) {
  return failure && failure->kind() != Error::Kind::needs_constant;
}

/// The builders turn negative axes and mixed dtypes into nodes that suit only the operands at hand.
bool is_built_for_its_operands(const ir::Node& node) {
  return node.def && node.def->kind != OpKind::elementwise && !node.is(gradient_op) && !node.is(ops::identity_op) &&
         !node.is(ops::stop_gradient_op) && !ir::opened_call(node);
}

/// Up to about `count` of the nearest nodes that `source` is computed from, by no back edge.
NodeSet nearest_ancestors(const ir::Node& source, size_t count) {
  NodeSet found;
  std::vector<const ir::Node*> queue{&source};
  for (size_t i = 0; i < queue.size() && queue.size() <= count; ++i) {
    for (const Tensor input : queue[i]->inputs()) {
      if (input && kind_of(input->producer()) != NodeKind::next_iteration && found.insert(&input->producer()).second)
        queue.push_back(&input->producer());
    }
  }
  return found;
}

/// Nothing if the walk would find more than `most` nodes.
std::optional<NodeSet> walk_upstream(Tensor tensor, Tensor cut, const NodeSet& border, size_t most) {
  struct Visit {
    const ir::Node* node;
    /// How many loops the walk has gone into from their ends. All the iterations of those come before.
    int loops;
  };
  NodeSet found;
  for (std::vector<Visit> pending{{&tensor->producer(), 0}}; !pending.empty();) {
    const auto [node, loops] = pending.back();
    pending.pop_back();
    const NodeKind kind = kind_of(*node);
    if (loops == 0 && (kind == NodeKind::next_iteration || border.contains(node))) continue;
    if (!found.insert(node).second) continue;
    if (found.size() > most) return std::nullopt;
    const int next =
        kind == NodeKind::exit_loop ? loops + 1 : std::max(0, loops - static_cast<int>(kind == NodeKind::enter_loop));
    for (const Tensor input : node->inputs()) {
      if (input && input != cut) pending.push_back({&input->producer(), next});
    }
    for (const ir::Node* before : node->control_inputs()) pending.push_back({before, next});
  }
  return found;
}

const ir::Node* reader_of_kind(Tensor tensor, NodeKind kind) {
  const auto& readers = tensor->users();
  const auto found = std::ranges::find_if(readers, [&](const ir::Node* reader) { return kind_of(*reader) == kind; });
  return found == readers.end() ? nullptr : *found;
}

/// A loop that is spelt out as edges has some on which no op may lie. For such a tensor, gives the nearest that holds
/// the same value and can be edited.
Tensor editable_twin(Tensor tensor) {
  const ir::Node& source = tensor->producer();
  if (const ir::Node* exit = reader_of_kind(tensor, NodeKind::exit_loop)) return exit->output();
  if (source.inputs().size() != 1) return {};
  const auto is_back_edge = [](Tensor input) {
    return input && kind_of(input->producer()) == NodeKind::next_iteration;
  };
  for (const ir::Node* reader : tensor->users()) {
    const bool feeds_variable =
        kind_of(*reader) == NodeKind::merge_branches && std::ranges::any_of(reader->inputs(), is_back_edge);
    const bool is_condition = kind_of(*reader) == NodeKind::switch_branch && reader->inputs().back() == tensor &&
                              reader_of_kind(reader->output(), NodeKind::exit_loop);
    if (feeds_variable || is_condition) return source.input(0);
  }
  return {};
}

/// Gives the owner one more operand, and each of its drafts a parameter for that. Returns the parameter's position.
size_t pass_in(const Drafts& drafts, Tensor outer, Transaction& edit) {
  ir::Node& owner = *drafts.owner;
  // A loop that tests its variables in a region of its own may know no other way to be given a value.
  const bool as_variable = !is_branch(owner) && owner.regions.size() == 2 && owner.captures == 0;
  const size_t position = bound_parameters(*drafts.builders[0]->region()).size();
  for (size_t k = 0; k < drafts.builders.size(); ++k) {
    ir::Graph& draft = *drafts.builders[k]->region();
    const Tensor parameter = draft.insert_parameter(position, outer->facts());
    draft.name_after(parameter->producer(), outer->name());
    edit.on_undo([&draft, position] { draft.erase_parameter(position); });
    if (!as_variable || owner.regions[k].name != "body") continue;
    draft.exit().add_input(parameter);
    edit.on_undo([&draft] { draft.exit().erase_input(draft.results().size() - 1); });
  }
  owner.add_input(outer);
  if (as_variable) {
    owner.add_output(outer->facts())->declared.dtype = outer.dtype();
  } else {
    ++owner.captures;
  }
  edit.on_undo([&owner, as_variable] {
    owner.erase_input(owner.inputs().size() - 1);
    if (as_variable) {
      owner.erase_output(owner.output_count() - 1);
    } else {
      --owner.captures;
    }
  });
  return position;
}

/// Makes operands of the owner out of what the ops in a draft have captured.
void bind_captures(const Drafts& drafts, ir::Graph& draft, Transaction& edit, const std::string& context) {
  const ir::Node& owner = *drafts.owner;
  for (const Tensor outer : Tensors(draft.builder->captured())) {
    if (outer->producer().removed()) continue;
    const Tensor captured = draft.builder->capture(outer);
    if (captured->users().empty()) continue;
    if (upstream_of(outer, owner).contains(&owner))
      fail("{}: {} is computed from {}, which would be a cycle", context, outer, owner.describe());
    const Tensors parameters = bound_parameters(draft);
    const auto has_it = [&](Tensor parameter) { return operand_for(parameter) == outer; };
    const auto found = std::find_if(parameters.end() - owner.captures, parameters.end(), has_it);
    const size_t position = found == parameters.end() ? pass_in(drafts, outer, edit) : found - parameters.begin();
    edit.reroute(captured, draft.parameters()[position]);
  }
}

/// The last step of a transaction on a draft: gives its node the new regions, and checks the graphs around it.
void hand_to_owner(ir::Graph& draft, Transaction& edit, const std::string& context) {
  Drafts& drafts = *drafts_around(draft);
  ir::Node& owner = *drafts.owner;
  owner.graph().refresh_facts();
  const size_t operands = owner.inputs().size();
  bind_captures(drafts, draft, edit, context);
  if (auto& outdated = table_of(draft)->outdated; outdated && owner.inputs().size() == operands) {
    for (Drafts* each = &drafts; each; each = drafts_around(each->owner->graph())) outdated->insert(each);
    return;
  }
  Transaction outer(owner.graph());
  outer.set_regions(owner, frozen(drafts));
  outer.commit(context);
}

}  // namespace

Transaction::Transaction(ir::Graph& graph) : graph_(graph), first_new_(graph.id_limit()), outputs_(graph.outputs) {
  check_editable(graph);
}

Transaction::~Transaction() {
  if (committed_) return;
  for (auto step = undo_.rbegin(); step != undo_.rend(); ++step) (*step)();
  graph_.outputs = std::move(outputs_);
  remove_new_nodes();
  if (before_ || has_changed_facts_) graph_.invalidate_facts();
}

void Transaction::remove_new_nodes() {
  ir::Nodes added = graph_.nodes(first_new_);
  // A user's function may have finished an edit of its own, which keeps what it needs.
  ir::Nodes roots;
  for (ir::Node* node : added) {
    for (const Tensor output : node->outputs()) {
      const auto is_old = [&](const ir::Node* user) { return !is_new(*user); };
      if (std::ranges::any_of(output->users(), is_old)) roots.push_back(node);
    }
  }
  const ir::Nodes needed = ir::ancestors(roots);
  const std::unordered_set<const ir::Node*> kept(needed.begin(), needed.end());
  // A draft's builder goes on handing out the parameters that it has made.
  std::erase_if(added, [&](const ir::Node* node) {
    return kept.contains(node) || (graph_.builder && node->role == ir::Role::input);
  });
  if (!added.empty()) remove_nodes(graph_, added);
}

void Transaction::set_input(ir::Node& node, size_t input, Tensor value) {
  const Tensor old = node.input(input);
  graph_.refresh_facts();
  if (&node != &graph_.exit() && (!old || !say_the_same(old->facts(), value->facts()))) touched_.push_back(&node);
  old_inputs_.try_emplace(&node, node.inputs());
  node.set_input(input, value);
  undo_.emplace_back([&node, input, old] { node.set_input(input, old); });
}

void Transaction::set_attrs(ir::Node& node, Attributes attrs) {
  graph_.refresh_facts();
  touched_.push_back(&node);
  undo_.emplace_back([&node, old = std::exchange(node.attrs, std::move(attrs))] { node.attrs = old; });
}

void Transaction::set_regions(ir::Node& node, std::vector<ir::Region> regions) {
  graph_.refresh_facts();
  touched_.push_back(&node);
  undo_.emplace_back([&node, old = std::exchange(node.regions, std::move(regions))] { node.regions = old; });
}

void Transaction::reroute(Tensor old, Tensor replacement, const std::function<bool(const ir::Node&, size_t)>& moves) {
  std::vector<Node> readers = old.consumers();
  if (!graph_.results().empty()) readers.emplace_back(&graph_.exit());
  for (const Node reader : readers) {
    ir::Node& node = *reader.operator->();
    for (size_t i = 0; i < node.inputs().size(); ++i) {
      if (node.input(i) == old && !stores_into(node, i) && (!moves || moves(node, i))) set_input(node, i, replacement);
    }
  }
  for (auto& [name, output] : graph_.outputs) output = output == old ? replacement : output;
}

void Transaction::remember_types() {
  if (before_) return;
  Before& before = before_.emplace();
  for (const ir::Node* node : graph_.nodes()) {
    for (const Tensor output : node->outputs()) {
      before.types.emplace(output, output->type());
      if (!is_fault(output->failure)) continue;
      before.failed.insert(output);
      before.failures.insert(output->failure->what());
    }
  }
}

/// A file's word on a shape stands in where inference fails, and is written back. It no longer holds once the shape
/// has changed, or an operand of a node that cannot be inferred. Returns whether the types must be inferred again.
bool Transaction::drop_stale_declarations(const Before& before) {
  const auto has_changed = [&](Tensor tensor) {
    const auto old = before.types.find(tensor);
    return old != before.types.end() && !have_same_static_sizes(old->second, tensor->type());
  };
  bool affects_types = false;
  for (ir::Node* node : graph_.nodes()) {
    if (!node->dialect && !ir::opened_call(*node)) continue;
    const bool reads_change = std::ranges::any_of(node->inputs(), has_changed);
    for (const Tensor output : node->outputs()) {
      const bool is_guess = output->failure && reads_change;
      if (!is_guess && !has_changed(output)) continue;
      set(node->attrs, node->attrs);  // So that it can be undone.
      if (node->dialect) node->dialect->restate_shapes(*node);
      Type vague = output->declared;
      if (!vague.shape || node->role != ir::Role::computed) continue;
      std::ranges::fill(*vague.shape, Dim::unknown());
      if (!is_guess) vague.shape.reset();
      if (alike(vague, output->declared)) continue;
      set(output->declared, std::move(vague));
      affects_types |= is_guess;
    }
  }
  return affects_types;
}

void Transaction::check_operands(const Before& before, const ir::Node& node) const {
  for (const Tensor output : node.outputs()) {
    const std::shared_ptr<const Error>& failure = output->failure;
    if (is_fault(failure) && !before.failed.contains(output) && !before.failures.contains(failure->what()))
      throw Error(*failure);
  }
  if (!is_built_for_its_operands(node)) return;
  const auto rewired = old_inputs_.find(&node);
  const Tensors& old_inputs = rewired == old_inputs_.end() ? node.inputs() : rewired->second;
  for (size_t i = 0; i < old_inputs.size(); ++i) {
    const auto old = before.types.find(old_inputs[i]);
    if (old == before.types.end()) continue;
    const Type& was = old->second;
    const Type& is = node.input(i)->type();
    if (!compatible({was.dtype}, {is.dtype}) || (was.shape && is.shape && was.rank() != is.rank()))
      fail("{} was built for {}, and would get {}", node.describe(), was, is);
  }
}

/// Infers only the touched nodes, and those that a constant among their outputs reaches. Gives up at the first type
/// that changes. Each step infers those of the last again, so it also gives up before it has cost as much as the graph.
bool Transaction::keeps_all_types() {
  for (size_t inferred = 0;;) {
    std::ranges::sort(touched_, {}, &ir::Node::id);
    touched_.erase(std::unique(touched_.begin(), touched_.end()), touched_.end());
    inferred += touched_.size();
    if (inferred > graph_.id_limit()) return false;
    if (std::ranges::any_of(touched_, [](const ir::Node* node) { return is_flow_or_state(*node); })) return false;
    const PartialInference inference(touched_);
    ir::Nodes reached;
    for (const ir::Node* node : touched_) {
      for (const Tensor output : node->outputs()) {
        const Facts& facts = inference.facts_of(output);
        if (output->failure || !alike(facts.type, output->type())) return false;
        if (say_the_same(facts, output->facts())) continue;
        std::ranges::copy_if(output->users(), std::back_inserter(reached), [&](const ir::Node* user) {
          return user != &graph_.exit() && !std::ranges::binary_search(touched_, user->id(), {}, &ir::Node::id);
        });
      }
    }
    if (!inference.is_complete()) return false;
    if (reached.empty()) {
      has_changed_facts_ = true;
      inference.adopt();
      touched_.clear();
      return true;
    }
    touched_.insert(touched_.end(), reached.begin(), reached.end());
  }
}

void Transaction::check(const std::string& context) {
  if (!before_ && (touched_.empty() || keeps_all_types())) return;
  remember_types();
  do {
    graph_.invalidate_facts();
    graph_.refresh_facts();
  } while (drop_stale_declarations(*before_));
  try {
    for (const ir::Node* node : ir::ancestors(graph_.nodes())) check_operands(*before_, *node);
  } catch (const Error& error) {
    throw error.within(context);
  }
}

void Transaction::commit(const std::string& context) {
  check(context);
  if (owner_of(graph_)) hand_to_owner(graph_, *this, context);
  graph_.note_edit();
  committed_ = true;
  if (before_) retype_drafts(graph_);
}

void publish(ir::Graph& graph) {
  if (owner_of(graph)) Transaction(graph).commit("cannot edit the body");
}

void check_editable(ir::Graph& graph) {
  if (graph.root().cursor.region)
    fail("a graph cannot be edited from inside a loop's body, a branch or a gradient's rule");
}

std::string check_stand_in(const ir::Graph& graph, Tensor old, Tensor replacement) {
  ir::check_member(graph, replacement);
  std::string context = text("cannot replace {} by {}", old, replacement);
  if (!compatible({old.dtype()}, {replacement.dtype()})) fail(Error::Kind::dtype, "{}: their dtypes differ", context);
  if (old.has_rank() && replacement.has_rank() && old.rank() != replacement.rank())
    fail("{}: their ranks differ", context);
  if (const Tensor twin = editable_twin(old); twin && replacement->producer().op != old->producer().op) {
    unsupported("{}: {} is part of a loop's frame, and its readers must read it directly; edit {} instead", context,
                old->producer().describe(), quote(twin.name()));
  }
  return context;
}

NodeSet upstream_of(Tensor tensor, const ir::Node& source, Tensor cut) {
  for (size_t reach = 16;; reach *= 4) {
    if (auto found = walk_upstream(tensor, cut, nearest_ancestors(source, reach), reach)) return std::move(*found);
  }
}

void remove_nodes(ir::Graph& graph, const ir::Nodes& nodes) {
  // From the back, where each tensor's list of readers is cheapest to shorten.
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) graph.remove(**node);
  for (ir::Node* node : nodes) {
    while (!node->control_users().empty()) node->control_users().back()->erase_control_input(*node);
    // The node stays allocated for the handles to it, but its value need not.
    if (!node->cell) continue;
    const Type type = Type::of(node->cell->read());
    node->output()->set_facts({type});
    node->cell = std::make_shared<Cell>(Array::scalar(false));
  }
  const auto is_removed = [](Tensor tensor) { return tensor->producer().removed(); };
  std::erase_if(graph.inputs, [&](const auto& input) { return is_removed(input.second); });
  graph.remove_aliases(is_removed);
  graph.note_edit();
}

void remove_unused(ir::Graph& graph, const ir::Nodes& candidates) {
  const std::unordered_set<const ir::Node*> members(candidates.begin(), candidates.end());
  const auto is_outsider = [&](const ir::Node* node) { return !members.contains(node); };
  ir::Nodes used;
  for (ir::Node* node : candidates) {
    if (std::ranges::any_of(successors(*node), is_outsider) ||
        std::ranges::any_of(node->outputs(), ir::is_declared_output)) {
      used.push_back(node);
    }
  }
  used = ir::ancestors(used);
  std::unordered_set<const ir::Node*> settled(used.begin(), used.end());
  ir::Nodes unused;
  std::ranges::copy_if(candidates, std::back_inserter(unused),
                       [&](const ir::Node* node) { return settled.insert(node).second; });
  remove_nodes(graph, unused);
}

}  // namespace regraft
