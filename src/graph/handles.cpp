// The public Tensor and Node, as views of the IR.
#include <algorithm>

#include "array/fail.h"
#include "graph/emit.h"
#include "regraft/graph.h"

namespace regraft {

ir::Value* Tensor::operator->() const {
  if (!value_) fail("expected a tensor, got none (a gradient is absent where no path leads from x to y)");
  return value_;
}

const std::string& Tensor::name() const { return (*this)->name(); }
DType Tensor::dtype() const { return (*this)->type().dtype; }
PartialShape Tensor::shape() const { return (*this)->type().shape; }
bool Tensor::has_rank() const { return (*this)->type().shape.has_value(); }
Graph Tensor::graph() const { return node().graph(); }
Node Tensor::node() const { return Node(&(*this)->producer()); }

int Tensor::rank() const {
  if (has_rank()) return value_->type().rank();
  const std::string context = text("the rank of {} is unknown", quote(name()));
  if (value_->failure) throw value_->failure->within(context);
  fail("{}; declare the shapes of the graph's inputs (input_shapes, when loading)", context);
}

std::vector<Node> Tensor::consumers() const {
  ir::Nodes users = (*this)->users();
  std::erase(users, &value_->graph().exit());
  std::ranges::sort(users, {}, &ir::Node::id);
  users.erase(std::unique(users.begin(), users.end()), users.end());
  return {users.begin(), users.end()};
}

Array Tensor::value() const {
  const ir::Node& leaf = (*this)->producer();
  if (!leaf.cell)
    fail("{} is not a weight or a constant, so it has no stored value; run the graph to compute it", *this);
  return leaf.cell->read().clone();
}

const std::string& Node::name() const { return node_->name(); }
const std::string& Node::op() const { return node_->op; }
std::string Node::dialect() const { return std::string(node_->dialect ? node_->dialect->name() : "core"); }
Tensors Node::inputs() const { return node_->inputs(); }
Tensors Node::outputs() const { return node_->outputs(); }
Attributes Node::attrs() const { return node_->dialect ? node_->attrs : node_->params.describe(); }

std::vector<Node> Node::control_inputs() const {
  return {node_->control_inputs().begin(), node_->control_inputs().end()};
}

Graph Node::graph() const { return Graph(node_->graph().root().shared_from_this()); }

std::string to_string(const Tensor& tensor) {
  if (!tensor) return "no tensor";
  return tensor->name().empty() ? to_string(tensor->type()) : text("{} ({})", quote(tensor->name()), tensor->type());
}

std::string to_string(const Node& node) { return node->describe(); }

}  // namespace regraft
