#pragma once

#include "ir/graph.h"

// The two halves of raising a lowered graph. Both throw OpsetTooOld (see node.h) for what the opset cannot express.
namespace regraft::onnx {

/// Lays the graph out with channels first and raises its layers. The ops that rearrange weights stay core ops, so that
/// they can be folded.
void raise_layers(ir::Graph& graph, int opset);

/// Leaves only `standard_op` nodes, parameters and stored tensors.
void raise_the_rest(ir::Graph& graph, int opset);

}  // namespace regraft::onnx
