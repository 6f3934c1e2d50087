#pragma once

#include "formats/raise.h"
#include "nn/all.h"

// TensorFlow's own ops as nodes of a lowered graph.
namespace regraft::tf {

using namespace raising;

/// Adds a node with one output. Its attribute `T` is the dtype of the first input, unless `attrs` has one.
Tensor standard(std::string_view op, const Tensors& inputs, const Type& output, Attributes attrs = {});

/// Sizes or axes as int32, which TensorFlow's attributes default to and its derivatives expect.
Tensor narrow(Tensor integers);
Tensor narrow(ir::Graph& graph, const ops::Operand& integers);

/// Whether every element is certain to be zero.
bool is_zeros(Tensor x);

}  // namespace regraft::tf
