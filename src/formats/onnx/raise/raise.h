#pragma once

#include "formats/raise.h"

namespace regraft::onnx {

/// What the opset cannot express is raised all the same, and noted here.
raising::Target target_at(int opset);

/// Lays the graph out with channels first and raises its layers. The ops that rearrange weights stay core ops, so that
/// they can be folded.
void raise_layers(ir::Graph& graph, raising::Target& target);

/// Leaves only standard ops, parameters and stored tensors.
void raise_the_rest(ir::Graph& graph, raising::Target& target);

}  // namespace regraft::onnx
