#pragma once

#include <string>

#include "nn/all.h"

// TensorFlow's own ops as nodes of a lowered graph, where they mix freely with core ops.
namespace regraft::tf {

/// The node's `op` and `attrs` are those to write.
extern const OpDef standard_op;

/// Adds a node with exactly these attributes.
Tensors standard_node(ir::Graph& graph, std::string op, const Tensors& inputs, Attributes attrs, const Types& outputs);

/// Adds a node with one output. Its attribute `T` is the dtype of the first input, unless `attrs` has one.
Tensor standard(std::string op, const Tensors& inputs, const Type& output, Attributes attrs = {});

/// The producer, if it is this standard op.
const ir::Node* produced_by(Tensor x, std::string_view op);

/// Sizes or axes as int32, which TensorFlow's attributes default to and its derivatives expect.
Tensor narrow(Tensor integers);
Tensor narrow(ir::Graph& graph, const ops::Operand& integers);

}  // namespace regraft::tf
