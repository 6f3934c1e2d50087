// The public Tensor and Node, as views of the IR.
#include <algorithm>

#include "array/arrangement.h"
#include "ir/emit.h"
#include "ir/lookup.h"
#include "regraft/graph.h"
#include "regraft/message.h"

namespace regraft {

Tensor::Tensor(ir::Value* value) : value_(value), generation_(value ? value->graph().generation() : ir::Generation{}) {}

const std::string& Tensor::name() const { return (*this)->name(); }
DType Tensor::dtype() const { return (*this)->type().dtype; }
PartialShape Tensor::shape() const { return (*this)->type().shape; }
bool Tensor::has_rank() const { return (*this)->type().shape.has_value(); }
Graph Tensor::graph() const { return node().graph(); }
Node Tensor::node() const { return Node(&(*this)->producer()); }

int Tensor::rank() const {
  if (has_rank()) return value_->type().rank();
  const std::string context = text("the rank of {} is unknown", name().empty() ? "an operand" : quote(name()));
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
  if (leaf.removed()) ir::check_member(leaf.graph(), leaf);
  if (!leaf.cell)
    fail("{} is not a weight or a constant, so it has no stored value; run the graph to compute it", *this);
  return leaf.cell->read().clone();
}

Node::Node(ir::Node* node) : node_(node), generation_(node ? node->graph().generation() : ir::Generation{}) {}

const std::string& Node::name() const { return (*this)->name(); }
const std::string& Node::op() const { return (*this)->op; }
std::string Node::dialect() const { return std::string((*this)->dialect ? (*this)->dialect->name() : "core"); }
Tensors Node::inputs() const { return (*this)->inputs(); }
Tensors Node::outputs() const { return (*this)->outputs(); }
Attributes Node::attrs() const {
  const bool has_own = (*this)->dialect || (*this)->attrs.contains(kArrangementAttribute);
  return has_own ? (*this)->attrs : (*this)->params.describe();
}

std::vector<Node> Node::control_inputs() const {
  return {(*this)->control_inputs().begin(), (*this)->control_inputs().end()};
}

Graph Node::graph() const { return Graph((*this)->graph().root().shared_from_this()); }

std::string to_string(const Tensor& tensor) {
  if (!tensor) return "no tensor";
  return tensor->name().empty() ? to_string(tensor->type()) : text("{} ({})", quote(tensor->name()), tensor->type());
}

std::string to_string(const Node& node) { return node->describe(); }

}  // namespace regraft
