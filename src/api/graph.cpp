// Looking into a graph, and adding leaves to it.
#include "regraft/graph.h"

#include <algorithm>

#include "api/function.h"
#include "api/training.h"
#include "edit/drafts.h"
#include "edit/transaction.h"
#include "ir/emit.h"
#include "ir/lookup.h"
#include "regraft/message.h"

namespace regraft {
namespace {

void check_free(const ir::Graph& graph, const std::string& name) {
  if (name.empty()) fail("a name cannot be empty");
  if (graph.find_tensor(name) || graph.find_node(name)) fail("the graph already has something named {}", quote(name));
}

Tensor named(Tensor leaf, const std::string& name) {
  if (leaf->name() == name) return leaf;
  leaf->graph().set_name(leaf->producer(), name);
  leaf->graph().set_name(leaf, name);
  return leaf;
}

/// Leaves belong to the whole graph, even if they are made while a loop's body is being built.
Tensor add_stored(ir::Graph& graph, const Array& value, ir::Role role) {
  if (!value) fail("expected an array, got none");
  const CursorScope outermost(graph, {});
  return emit_stored(graph, std::make_shared<Cell>(value.clone()), role);
}

}  // namespace

bool Graph::contains(Node node) const { return &node->graph() == graph_.get() && !node->removed(); }

std::vector<Node> Graph::nodes() const {
  const ir::Nodes all = graph_->nodes();
  return {all.begin(), all.end()};
}

NamedTensors Graph::inputs() const { return graph_->inputs; }
NamedTensors Graph::outputs() const { return graph_->outputs; }
NamedTensors Graph::weights() const { return graph_->weights(); }

NamedTensors Graph::state() const {
  NamedTensors found = variables_of(*graph_);
  std::erase_if(found, [](const auto& variable) { return variable.second->producer().role != ir::Role::state; });
  return found;
}

Tensor Graph::input(const std::string& name, const PartialShape& shape, DType dtype) {
  check_free(*graph_, name);
  if (size_of(dtype) == 0) unsupported("the input {} cannot have the dtype {}", quote(name), dtype);
  const auto is_negative = [](const Dim& size) { return size.is_static() && size.size() < 0; };
  if (shape && std::ranges::any_of(*shape, is_negative)) {
    fail("the input {} cannot have the shape {}; a dynamic size is a name, or unknown (None)", quote(name), *shape);
  }
  const CursorScope outermost(*graph_, {});
  const Tensor input =
      emit_typed(*graph_, {.def = &ir::input_op, .role = ir::Role::input}, {}, {facts_for({dtype, shape})}).output();
  input->declared = {dtype, shape};
  graph_->inputs.emplace_back(name, named(input, name));
  return input;
}

Tensor Graph::input(const std::string& name, std::initializer_list<Dim> shape, DType dtype) {
  return input(name, PartialShape(Dims(shape)), dtype);
}

Tensor Graph::constant(const Array& value, const std::string& name) {
  if (name.empty()) return add_stored(*graph_, value, ir::Role::constant);
  check_free(*graph_, name);
  return named(add_stored(*graph_, value, ir::Role::constant), name);
}

Tensor Graph::variable(const std::string& name, const Array& value, bool trainable) {
  check_free(*graph_, name);
  return named(add_stored(*graph_, value, trainable && is_inexact(value.dtype()) ? ir::Role::weight : ir::Role::state),
               name);
}

void Graph::set_output(const std::string& name, Tensor tensor) {
  ir::check_member(*graph_, tensor);
  if (name.empty()) fail("a name cannot be empty");
  const auto found = std::ranges::find(graph_->outputs, name, &NamedTensors::value_type::first);
  (found == graph_->outputs.end() ? graph_->outputs.emplace_back() : *found) = {name, tensor};
}

void Graph::remove_output(const std::string& name) {
  if (std::erase_if(graph_->outputs, [&](const auto& output) { return output.first == name; }) == 0) {
    fail(Error::Kind::not_found, "the graph has no output named {}", quote(name));
  }
}

void Graph::assign(Tensor tensor, const Array& value) {
  ir::Graph& home = home_of(*graph_, tensor);
  const ir::Node& leaf = tensor->producer();
  if (!leaf.cell) fail("{} is not a weight or a constant, so it cannot be assigned; feed it instead", tensor);
  const Array converted = conform(value, Type::of(leaf.cell->read()), "the value for " + quote(tensor.name()));
  leaf.cell->write(converted.data() == value.data() ? value.clone() : converted);
  // Shapes may follow from a constant.
  if (leaf.role != ir::Role::constant) return;
  home.invalidate_facts();
  publish(home);
}

}  // namespace regraft
