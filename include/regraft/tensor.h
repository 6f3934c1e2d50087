#pragma once

#include <functional>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "regraft/array.h"
#include "regraft/dim.h"

namespace regraft::ir {
class Node;
class Value;
}  // namespace regraft::ir

#pragma GCC visibility push(default)

namespace regraft {

namespace ir {

/// Which graph a handle was made in; not part of the stable interface.
struct Generation {
  uint32_t slot = 0;
  uint32_t count = 0;
  bool operator==(const Generation&) const = default;
};
}  // namespace ir

class Graph;
class Node;

using Attribute =
    std::variant<bool, int64_t, double, std::string, DType, Array, PartialShape, std::vector<int64_t>,
                 std::vector<double>, std::vector<std::string>, std::vector<DType>, std::vector<PartialShape>>;
using Attributes = std::map<std::string, Attribute, std::less<>>;

/// A symbolic value in a graph. It is a plain handle; to use it after the last copy of its Graph has gone is an error.
/// `==` asks whether two handles are the same tensor; the op is `ops::equal`.
class Tensor {
 public:
  /// No tensor: an omitted operand, or a gradient that does not exist. False in a condition.
  Tensor() = default;
  explicit Tensor(ir::Value* value);

  explicit operator bool() const { return value_ != nullptr; }
  bool operator==(const Tensor&) const = default;

  const std::string& name() const;
  DType dtype() const;
  PartialShape shape() const;
  bool has_rank() const;
  /// Throws if the rank is unknown.
  int rank() const;

  Graph graph() const;
  Node node() const;
  /// The nodes that read this tensor, each once, in the order they were added.
  std::vector<Node> consumers() const;

  /// The current contents of a weight or a constant.
  Array value() const;

  /// The library's own view of the tensor; not part of the stable interface.
  ir::Value* operator->() const;

 private:
  friend struct std::hash<Tensor>;
  ir::Value* value_ = nullptr;
  ir::Generation generation_;
};

using Tensors = std::vector<Tensor>;

/// An operation in a graph, with the op, name and attributes that its file gave it. A handle, like Tensor.
class Node {
 public:
  explicit Node(ir::Node* node);

  bool operator==(const Node&) const = default;

  const std::string& name() const;
  const std::string& op() const;
  /// "onnx", "tf", "keras" or "core".
  std::string dialect() const;
  /// An omitted optional input is a null Tensor. What a loop or a branch captures comes last.
  Tensors inputs() const;
  Tensors outputs() const;
  /// Nodes that must run first, though no data flows from them. TensorFlow graphs have these.
  std::vector<Node> control_inputs() const;
  Attributes attrs() const;
  Graph graph() const;

  /// The library's own view of the node; not part of the stable interface.
  ir::Node* operator->() const;

 private:
  ir::Node* node_;
  ir::Generation generation_;
};

std::string to_string(const Tensor& tensor);
std::string to_string(const Node& node);

}  // namespace regraft

template <>
struct std::hash<regraft::Tensor> {
  size_t operator()(const regraft::Tensor& tensor) const noexcept { return std::hash<void*>{}(tensor.value_); }
};

#pragma GCC visibility pop
