#pragma once

#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "edit/partial_inference.h"
#include "ops/lowering.h"

namespace regraft {

/// What each tensor of a user's graph is in core ops, which is how an edit sees past the spelling of a format.
///
/// A node is *opaque* if its value is not all there is to it: it has regions or control inputs, reads what is assigned,
/// or is differentiated against. Its outputs, like the graph's inputs, are parameters of the lowered graph.
class CoreView {
 public:
  enum class Purpose : uint8_t {
    /// What acts otherwise in training, such as dropout, is opaque.
    rewriting,
    /// It acts as in inference. What stops or changes a gradient is opaque, so the core ops can be simplified.
    inference,
  };

  /// Lowers nothing yet.
  CoreView(ir::Graph& source, Purpose purpose);
  ~CoreView();

  /// Lowers a node, after those that it reads.
  void add(const ir::Node& node);
  /// Lowers all nodes, and returns them in that order.
  ir::Nodes add_all();
  /// In place of `add`, for a node with one output.
  void bind(Tensor tensor, Tensor value);

  /// What the node would give with other operands and perhaps attributes. Empty if it cannot take them.
  Tensors try_out(const ir::Node& node, const Tensors& values);

  ir::Graph& graph() const { return *core_; }
  /// Null if not even its dtype is known.
  Tensor value_of(Tensor tensor) const;
  /// The first tensor with this value. Null for one that lies inside a node.
  Tensor tensor_of(Tensor value) const;
  bool is_opaque(const ir::Node& node) const { return !parts_.contains(&node); }
  /// The core nodes that a node became, and the node that one of those came from.
  ir::Nodes parts_of(const ir::Node& node) const;
  const ir::Node* origin_of(const ir::Node& part) const;

 private:
  class Builder;

  bool must_be_opaque(const ir::Node& node) const;
  Type guess_type(Tensor output);
  Tensors lower(const ir::Node& node);

  ir::Graph& source_;
  Purpose purpose_;
  std::shared_ptr<ir::Graph> core_;
  std::unique_ptr<Builder> builder_;
  std::unordered_set<Tensor> assigned_;
  ir::TensorMap values_;
  ir::TensorMap tensors_;
  std::unordered_map<const ir::Node*, ir::Nodes> parts_;
  std::unordered_map<const ir::Node*, const ir::Node*> origins_;
};

/// Each node after its inputs, but for the back edges of a loop, and otherwise by position.
ir::Nodes in_order(const ir::Graph& graph);

/// The variables that running these nodes may change.
std::unordered_set<Tensor> assigned_by(const ir::Nodes& nodes);

/// Whether a core op only moves, repeats or picks elements.
bool only_moves(const ir::Node& part);

}  // namespace regraft
