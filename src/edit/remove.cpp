// Edits that take nodes out.
#include <algorithm>
#include <map>

#include "edit/drafts.h"
#include "edit/kinds.h"
#include "edit/transaction.h"
#include "ir/lookup.h"
#include "ir/order.h"
#include "regraft/graph.h"
#include "regraft/message.h"

namespace regraft {
namespace {

void check_unread(Tensor tensor, const NodeSet& removed) {
  const std::string context = "cannot remove " + tensor->producer().describe();
  for (const ir::Node* user : tensor->users()) {
    if (user == &tensor->graph().exit()) fail("{}: it computes one of its body's outputs", context);
    if (removed.contains(user)) continue;
    const bool can_bypass = tensor->index() == 0 && std::ranges::any_of(tensor->producer().inputs(), [&](Tensor input) {
                              return input && compatible(input->type(), tensor->type());
                            });
    fail("{}: {} reads its output; replace that first{}", context, quote(user->name()),
         can_bypass ? ", or use bypass" : "");
  }
  if (ir::is_declared_output(tensor)) fail("{}: it computes one of the graph's outputs", context);
}

/// Makes the nodes that wait for `node` wait for `others` too.
void hand_on_control_users(const ir::Node& node, const ir::Nodes& others) {
  for (ir::Node* user : node.control_users()) {
    for (ir::Node* other : others) {
      if (std::ranges::count(user->control_inputs(), other) == 0) user->add_control_input(*other);
    }
  }
}

/// A size that inference has worked out has no name that a file could give it.
PartialShape as_declared(PartialShape shape) {
  for (size_t axis = 0; shape && axis < shape->size(); ++axis) {
    if (Dim& size = (*shape)[axis]; !size.is_static() && !size.name()) size = Dim::unknown();
  }
  return shape;
}

}  // namespace

void Graph::remove(const std::vector<Node>& nodes) {
  check_editable(*graph_);
  NodeSet members;
  ir::Nodes unwanted;
  for (const Node node : nodes) {
    home_of(*graph_, *node.operator->());
    if (members.insert(node.operator->()).second) unwanted.push_back(node.operator->());
  }
  // A loop or a branch takes its bodies along.
  std::erase_if(unwanted, [&](const ir::Node* node) {
    while (node && !members.contains(owner_of(node->graph()))) node = owner_of(node->graph());
    return node != nullptr;
  });
  std::map<ir::Graph*, ir::Nodes> by_home;
  for (ir::Node* node : unwanted) {
    if (node->role == ir::Role::input && owner_of(node->graph()))
      fail("cannot remove {}: it is an input of its body", node->describe());
    for (const Tensor output : node->outputs()) check_unread(output, members);
    by_home[&node->graph()].push_back(node);
  }
  for (const auto& [home, own] : by_home) {
    remove_nodes(*home, own);
    publish(*home);
  }
}

void Graph::bypass(Node node, int64_t input) {
  ir::Node& skipped = *node.operator->();
  ir::Graph& home = home_of(*graph_, skipped);
  if (input < 0 || input >= std::ssize(skipped.inputs()) || !skipped.input(input))
    fail("cannot bypass {}: it has no input {}", node, input);
  if (skipped.output_count() == 0) fail("cannot bypass {}: it has no output; use remove", node);
  for (const Tensor output : skipped.outputs()) {
    if (output->index() > 0 && ir::is_used(output))
      fail("cannot bypass {}: its output {} is used too; replace that first", node, output);
  }
  // Waiting for a Switch is not waiting for one of its sides.
  if (!skipped.control_users().empty() && kind_of(skipped.input(input)->producer()) == NodeKind::switch_branch)
    fail("cannot bypass {}: other nodes hang on it to know whether their branch is taken", node);

  const Tensor output = skipped.output();
  const std::vector<Node> readers = output.consumers();
  replace(output, skipped.input(input));
  // What stores into a reference stayed behind, and has nowhere else to go.
  ir::replace_uses(output, skipped.input(input));
  for (const Node reader : readers) {
    for (ir::Node* before : skipped.control_inputs()) reader->add_control_input(*before);
  }
  hand_on_control_users(skipped, skipped.control_inputs());
  hand_on_control_users(skipped, {&skipped.input(input)->producer()});
  const bool had_control_edges = !skipped.control_inputs().empty() || !skipped.control_users().empty();
  remove_nodes(home, {&skipped});
  if (had_control_edges) publish(home);
}

int64_t Graph::prune(const std::vector<Fetch>& keep) {
  check_editable(*graph_);
  ir::Nodes roots;
  for (const auto& [name, output] : graph_->outputs) roots.push_back(&output->producer());
  for (const Fetch& item : keep) {
    const Tensor* tensor = std::get_if<Tensor>(&item);
    ir::check_member(*graph_, *roots.emplace_back(tensor ? &(*tensor)->producer() : std::get<Node>(item).operator->()));
  }
  if (roots.empty()) fail("pruning would leave nothing, as the graph declares no outputs; name what to keep");
  std::vector<bool> needed(graph_->id_limit());
  for (const ir::Node* node : ir::ancestors(roots)) needed[node->id()] = true;
  ir::Nodes unwanted = graph_->nodes();
  std::erase_if(unwanted, [&](const ir::Node* node) { return needed[node->id()]; });
  remove_nodes(*graph_, unwanted);
  return std::ssize(unwanted);
}

Tensor Graph::make_input(Tensor tensor, const InputOptions& options) {
  ir::check_member(*graph_, tensor);
  if (tensor->type().is_list()) unsupported("{} is a list, which cannot be made an input", tensor);
  const auto key = std::ranges::find(graph_->inputs, tensor, &NamedTensors::value_type::second);
  const std::string name = !options.name.empty()         ? options.name
                           : key == graph_->inputs.end() ? tensor.name()
                                                         : key->first;
  if (const Tensor holder = graph_->find_tensor(name); holder && holder != tensor)
    fail("the graph already has a tensor named {}", quote(name));
  ir::Nodes sources = ir::ancestors({&tensor->producer()});

  Transaction edit(*graph_);
  const DType dtype = options.dtype.value_or(tensor.dtype() == DType::unknown ? DType::float32 : tensor.dtype());
  const Tensor made =
      input(graph_->unique_name(name + "/input"), options.shape ? options.shape : as_declared(tensor.shape()), dtype);
  const std::string context = check_stand_in(*graph_, tensor, made);
  edit.reroute(tensor, made);
  edit.check(context);
  // A transaction lets off a node that had no type before either.
  for (const ir::Node* reader : made->users()) {
    const std::shared_ptr<const Error> failure = reader->output_count() > 0 ? reader->output()->failure : nullptr;
    const bool is_own =
        failure && std::ranges::none_of(reader->inputs(), [&](Tensor x) { return x && x->failure == failure; });
    if (is_own && (failure->kind() == Error::Kind::invalid || failure->kind() == Error::Kind::dtype))
      throw failure->within(context);
  }
  edit.commit(context);

  remove_unused(*graph_, sources);
  // An op with other outputs may have stayed.
  if (!tensor->producer().removed() && tensor.name() == name)
    graph_->set_name(tensor, graph_->unique_name(name + "/computed"));
  graph_->remove_aliases([&](Tensor other) { return other == tensor; });
  graph_->inputs.back().first = name;
  graph_->set_name(made, name);
  if (!tensor->producer().removed()) return made;
  if (tensor->index() == 0) graph_->set_name(made->producer(), tensor->producer().name());
  if (tensor.name() != name) graph_->add_alias(tensor.name(), made);
  return made;
}

}  // namespace regraft
