#pragma once

#include <functional>

#include "ir/emit.h"
#include "regraft/message.h"
#include "regraft/ops.h"

// What every builder function needs.
//
// A builder may rely on ranks, but takes sizes from `shape_of` and not from a type: the user's graph can be edited
// after the node is added, and exports keep their dynamic sizes. `shape_of` folds away wherever sizes are known.
namespace regraft::ops {

/// The dtype that two tensors are converted to before they are combined.
DType promote(DType a, DType b);

/// The graph of the first tensor among the operands.
ir::Graph& graph_of(const std::vector<Operand>& operands);
using regraft::graph_of;

/// Makes tensors of one dtype out of operands. With `floating`, integers and booleans become float32.
Tensors unify(ir::Graph& graph, const std::vector<Operand>& operands, bool floating = false);
Tensors unify(const std::vector<Operand>& operands, bool floating = false);

/// A tensor of exactly this dtype.
Tensor to_tensor(ir::Graph& graph, const Operand& operand, DType dtype);
/// An int64 tensor. Floats are refused.
Tensor to_indices(ir::Graph& graph, const Operand& operand);
/// An int64 vector.
Tensor to_vector(ir::Graph& graph, const Sizes& sizes);
/// `x`, or `x` as float32 if it is neither a float nor complex.
Tensor to_float(Tensor x);

/// The value of an operand that decides a rank or an attribute. If it is not known, the Error has the kind
/// `needs_constant`, and a compiled function then tries again, specialised on the small arrays that it is fed.
/// Never read an operand this way if a gradient may flow to it.
Array constant_value(Tensor operand, std::string_view what);
std::vector<int64_t> constant_integers(Tensor operand, std::string_view what);

/// Wraps, sorts and checks a list of axes.
Axes normalize_axes(const Axes& axes, int rank);
/// first, first + 1, ..., end - 1.
Axes axis_range(int64_t first, int64_t end);

/// Adds one node called `name`, which lowering replaces by `build(graph, inputs)`.
Tensor defer(ir::Graph& graph, std::string name, const Tensors& inputs, Type type,
             std::function<Tensor(ir::Graph&, const Tensors&)> build);

/// Calls `build(inputs)`, now if all their ranks are known and otherwise once they are. The result has `dtype`.
Tensor when_ranked(const char* name, const Tensors& inputs, DType dtype, std::function<Tensor(const Tensors&)> build);

// For type rules.

void expect_float(const Type& type);
void expect_same_dtype(const Type& a, const Type& b);
/// Checks that two sizes may be equal, and returns the better known.
Dim merge_dims(const Dim& a, const Dim& b, std::string_view what);
Dims broadcast_dims(const Dims& a, const Dims& b);
/// The elements of a shape operand, checked not to be negative.
Dims shape_operand(const InferArgs& op, int input);
/// The type rule of an op whose one output has the type of its first input, which is a float.
Types same_float_type(const InferArgs& op);

/// The parameters of an op that has only an axis, or only a list of them.
struct OnAxis {
  int axis;
  bool operator==(const OnAxis&) const = default;
  Attributes describe() const { return {{"axis", int64_t{axis}}}; }
};

struct OnAxes {
  Axes axes;
  bool operator==(const OnAxes&) const = default;
  Attributes describe() const { return {{"axes", axes}}; }
};

}  // namespace regraft::ops
