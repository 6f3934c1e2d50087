#include "ir/node.h"

#include <iterator>

#include "regraft/message.h"

namespace regraft {

Dims InferArgs::sizes(int i) const {
  if (std::optional<Dims> elements = facts(i).symbolic_elements()) return *elements;
  if (!is_integer(input(i).dtype) || input(i).rank() > 1) fail("expected a vector of integers, got {}", input(i));
  if (input(i).is_static()) unsupported("a list of {} sizes is too long", input(i).element_count());
  fail(Error::Kind::needs_constant, "the length of a shape must be known before the run, but it has type {}", input(i));
}

namespace ir {
namespace {

/// Passes go through a graph in one direction or the other, so the user to go is mostly near an end.
void erase_one(std::vector<Node*>& nodes, const Node* node) {
  auto front = nodes.begin();
  auto back = std::prev(nodes.end());
  while (*back != node && *front != node) {
    ++front;
    --back;
  }
  nodes.erase(*back == node ? back : front);
}

}  // namespace

Graph& Value::graph() const { return producer_.graph(); }

Node* Value::produced_by(const OpDef& op) const { return producer_.is(op) ? &producer_ : nullptr; }

Tensors Node::outputs() const {
  Tensors result;
  result.reserve(outputs_.size());
  for (const auto& value : outputs_) result.emplace_back(value.get());
  return result;
}

void Node::set_input(size_t i, Tensor value) {
  if (inputs_[i]) erase_one(inputs_[i]->users_, this);
  inputs_[i] = value;
  if (value) value->users_.push_back(this);
}

void Node::insert_input(size_t i, Tensor value) {
  inputs_.insert(inputs_.begin() + static_cast<ptrdiff_t>(i), Tensor());
  set_input(i, value);
}

void Node::erase_input(size_t i) {
  set_input(i, {});
  inputs_.erase(inputs_.begin() + static_cast<ptrdiff_t>(i));
}

void Node::add_control_input(Node& node) {
  control_inputs_.push_back(&node);
  node.control_users_.push_back(this);
}

void Node::clear_control_inputs() {
  for (Node* node : control_inputs_) erase_one(node->control_users_, this);
  control_inputs_.clear();
}

void Node::erase_control_input(Node& node) {
  erase_one(control_inputs_, &node);
  erase_one(node.control_users_, this);
}

Tensor Node::add_output(Facts facts) {
  outputs_.push_back(std::make_unique<Value>(*this, static_cast<int>(outputs_.size())));
  outputs_.back()->set_facts(std::move(facts));
  return Tensor(outputs_.back().get());
}

void Node::erase_output(size_t i) {
  outputs_.erase(outputs_.begin() + static_cast<ptrdiff_t>(i));
  for (; i < outputs_.size(); ++i) outputs_[i]->index_ = static_cast<int>(i);
}

std::string Node::describe() const {
  if (origin) return *origin;
  return text("{}node {} ({})", dialect ? dialect->file() + ": " : "", quote(name_), escaped(op));
}

}  // namespace ir
}  // namespace regraft
