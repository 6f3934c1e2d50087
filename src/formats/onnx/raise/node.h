#pragma once

#include <string>
#include <string_view>

#include "ops/builder.h"

// Raising rewrites a lowered graph in place, until it holds only standard ONNX nodes and stored tensors. A raising may
// mix those with core ops, which are folded, merged and raised in their turn.
namespace regraft::onnx {

/// An op of ONNX's standard domain. `Node::op` is its name, and its regions are subgraphs.
extern const OpDef standard_op;

struct Standard {
  std::string op;
  Attributes attrs;
  size_t output_count;
  bool operator==(const Standard&) const = default;
  Attributes describe() const { return attrs; }
};

/// Stands in for an optional input that is skipped.
inline constexpr std::string_view kOmitted = "(omitted)";

/// Adds an ONNX node. Nothing is inferred, so the caller gives the types. A null input is omitted.
Tensors standard_many(ir::Graph& graph, std::string_view op, Tensors inputs, const Types& types, Attributes attrs = {});
Tensor standard(std::string_view op, const Tensors& inputs, const Type& type, Attributes attrs = {});

/// The producer, if it is this ONNX op.
const ir::Node* raised_as(Tensor tensor, std::string_view op);

/// Thrown when the opset is too old. It is no Error, because the writer goes on to find one that will do.
struct OpsetTooOld {
  int needed;
  /// The start of a message: the node, and what it needs the opset for.
  std::string subject;
};

/// A core node as its raising sees it.
class CoreNode : public OpArgs {
 public:
  CoreNode(const ir::Node& node, int opset) : OpArgs(node.inputs(), node.params), node_(node), opset_(opset) {}

  const ir::Node& node() const { return node_; }
  ir::Graph& graph() const { return node_.graph().root(); }
  int opset() const { return opset_; }
  /// Of an output.
  const Type& type(size_t output = 0) const { return node_.output(output)->type(); }
  /// Of the first input.
  DType dtype() const { return input(0).dtype(); }

  /// Throws OpsetTooOld unless the opset is at least this one.
  void need(int opset, std::string_view what) const;

  /// An ONNX node that gives what this node gives.
  Tensor as(std::string_view op, const Tensors& operands, Attributes attrs = {}) const {
    return standard(op, operands, type(), std::move(attrs));
  }

  /// The same, for an op whose list of `axes` was an attribute before the opset `since`, and is an input from then on.
  Tensor with_axes(std::string_view op, const ops::Axes& axes, int since, Attributes attrs = {}) const;

 private:
  const ir::Node& node_;
  int opset_;
};

// Small steps that many raisings take.

Tensor vector_of(ir::Graph& graph, const Shape& numbers);
/// The elements of an integer tensor, if they are known.
std::optional<Shape> known_integers(Tensor x);
/// Whether every element of an integer tensor is certain to be at least zero.
bool is_nonnegative(Tensor x);
/// Positions along an axis of `size`, counted from its start even where they were counted from its end.
Tensor from_start(Tensor positions, Tensor size);
/// Zeros with the dtype of `like`.
Tensor zeros(const ops::Sizes& shape, Tensor like);
/// A vector with an entry for each axis of `x`, which is `value` on one of them and zero on the others.
Tensor on_axis(Tensor x, int64_t axis, const ops::Operand& value);
/// The shape of `x` with other sizes in place of one axis.
Tensor shape_with(Tensor x, int64_t axis, const ops::Operand& sizes);

}  // namespace regraft::onnx
