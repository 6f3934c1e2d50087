// Edits that change what a node reads, or how.
#include <algorithm>

#include "autodiff/custom_gradient.h"
#include "autodiff/gradient.h"
#include "edit/drafts.h"
#include "edit/kinds.h"
#include "edit/transaction.h"
#include "ir/lookup.h"
#include "regraft/graph.h"
#include "regraft/message.h"

namespace regraft {
namespace {

/// Moves those readers of `old` that were there before the transaction, and that `replacement` is not computed from.
void put_in_place(Transaction& edit, Tensor old, Tensor replacement) {
  replacement = visible_from(old->graph(), replacement);
  const std::string context = check_stand_in(old->graph(), old, replacement);
  const std::unordered_set<const ir::Node*> upstream = upstream_of(replacement, old->producer(), old);
  const bool is_inserted = std::ranges::any_of(old->users(), [&](ir::Node* user) { return upstream.contains(user); });
  edit.reroute(old, replacement, [&](const ir::Node& reader, size_t input) {
    // A gradient against `old` stays one, and so takes in what was inserted.
    return !edit.is_new(reader) && !upstream.contains(&reader) && !(is_inserted && is_gradient_target(reader, input));
  });
  edit.commit(context);
}

/// Lets 1 stand for 1.0 and for true, where the attribute is known to have the other type.
Attribute convert_for(const ir::Node& node, const std::string& name, Attribute value) {
  const auto old = node.attrs.find(name);
  const auto had = [&]<class T>(const T&) { return old != node.attrs.end() && std::holds_alternative<T>(old->second); };
  if (const auto* number = std::get_if<int64_t>(&value)) {
    if (had(double{})) return static_cast<double>(*number);
    if (had(bool{}) && (*number == 0 || *number == 1)) return *number == 1;
  }
  if (const auto* numbers = std::get_if<Shape>(&value)) {
    if (had(std::vector<double>{})) return std::vector<double>(numbers->begin(), numbers->end());
    if (had(PartialShape{})) return PartialShape(Dims(numbers->begin(), numbers->end()));
  }
  if (const auto* word = std::get_if<std::string>(&value); word && had(DType{})) return parse_dtype(*word);
  if (const auto* array = std::get_if<Array>(&value)) return array->clone();
  return value;
}

ir::Node& check_attribute(ir::Graph& graph, Node handle, const std::string& name) {
  ir::Node& node = *handle.operator->();
  home_of(graph, node);
  if (node.role != ir::Role::computed) {
    fail("{} is an input or holds a value; change it with set_batch_size, assign or replace", node.describe());
  }
  if (!node.dialect) unsupported("{} is not from a file, so build another and replace its outputs", node.describe());
  if (std::ranges::count(node.regions, name, &ir::Region::name) > 0)
    unsupported("{}: the attribute {} is a subgraph; edit the nodes of its body", node.describe(), quote(name));
  return node;
}

void set_attributes(ir::Node& node, Attributes attrs, const std::string& name) {
  Transaction edit(node.graph());
  edit.set_attrs(node, std::move(attrs));
  edit.commit(text("cannot change the attribute {}", quote(name)));
}

/// Checks that the node computes something, and is no part of the plumbing that a dialect restructures.
ir::Node& check_overridable(ir::Graph& graph, Node handle) {
  ir::Node& node = *handle.operator->();
  home_of(graph, node);
  if (node.inputs().empty() || node.output_count() == 0)
    fail("{} passes no gradient, as it lacks inputs or outputs; override that of its readers", node.describe());
  if (is_flow_or_state(node)) {
    unsupported("{} steers control flow or changes state; override the gradient of a neighbour", node.describe());
  }
  return node;
}

}  // namespace

void Graph::replace(Tensor old, Tensor replacement) {
  Transaction edit(home_of(*graph_, old));
  put_in_place(edit, old, replacement);
}

Tensor Graph::insert(Tensor after, const std::function<Tensor(Tensor)>& function) {
  ir::Graph& home = home_of(*graph_, after);
  Transaction edit(home);
  const Tensor inserted = build_in(home, [&] { return function(after); });
  ir::check_member(home, after);
  put_in_place(edit, after, inserted);
  return inserted;
}

void Graph::set_input(Node node, int64_t index, Tensor value) {
  ir::Node& reader = *node.operator->();
  ir::Graph& home = home_of(*graph_, reader);
  value = visible_from(home, value);
  const int64_t count = std::ssize(reader.inputs());
  if (index < -count || index >= count) fail("{} has {} inputs, so none has the index {}", node, count, index);
  if (index < 0) index += count;
  const Tensor old = reader.input(index);
  const std::string context = old ? check_stand_in(home, old, value) : text("cannot fill in {}", value);
  if (upstream_of(value, reader).contains(&reader))
    fail("{}: it is computed from {}, which would be a cycle", context, node);
  Transaction edit(home);
  edit.set_input(reader, index, value);
  edit.commit(context);
}

void Graph::set_attr(Node node, const std::string& name, const Attribute& value) {
  ir::Node& owner = check_attribute(*graph_, node, name);
  Attributes attrs = owner.attrs;
  attrs[name] = convert_for(owner, name, value);
  owner.dialect->adapt_attributes(owner, attrs);
  if (const auto old = owner.attrs.find(name); old != owner.attrs.end() && old->second.index() != attrs[name].index())
    fail(Error::Kind::dtype, "{}: the attribute {} has another type than the new value", node, quote(name));
  set_attributes(owner, std::move(attrs), name);
}

void Graph::remove_attr(Node node, const std::string& name) {
  ir::Node& owner = check_attribute(*graph_, node, name);
  Attributes attrs = owner.attrs;
  owner.dialect->adapt_attributes(owner, attrs);
  if (attrs.erase(name) == 0) fail(Error::Kind::not_found, "{} has no attribute {}", node, quote(name));
  set_attributes(owner, std::move(attrs), name);
}

void Graph::override_gradient(Node node, GradientOverride how) {
  const auto pass_first = [](const Tensors& inputs, const Tensors&, const Tensors& grads) {
    Tensors gradients(inputs.size());
    gradients[0] = grads[0];
    if (!grads[0]) fail(Error::Kind::dtype, "its first output is not a float, so it has no gradient to pass on");
    return gradients;
  };
  override_gradient(node, how == GradientOverride::stop ? GradientRule() : pass_first);
}

void Graph::override_gradient(Node node, const GradientRule& rule) {
  ir::Node& subject = check_overridable(*graph_, node);
  const std::string context = text("cannot override the gradient of {}", node);
  Transaction edit(subject.graph());
  CustomGradient gradient;
  try {
    gradient = build_in(subject.graph(), [&] { return trace_gradient(subject, rule); });
    for (const Tensor operand : gradient.operands) {
      if (upstream_of(operand, subject).contains(&subject))
        fail("the rule uses {}, which is computed from the node; compute it inside the rule", operand);
    }
  } catch (const Error& error) {
    throw error.within(context);
  }
  install_gradient(subject, std::move(gradient));
  edit.commit(context);
}

}  // namespace regraft
