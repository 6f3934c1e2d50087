#pragma once

#include "formats/onnx/raise/node.h"

// While and If stay core ops for as long as the graph is simplified, and become Loop and If at the very end.
namespace regraft::onnx {

/// How many iterations a While makes, as a tensor beside it, or null unless that is settled before it starts.
Tensor iteration_count(const ir::Node& loop);

/// Adds to a While what will be a scan output: the values that `row` had in its body, stacked.
Tensor collect(ir::Node& loop, Tensor row);

/// Makes each While count as a Loop does. Call it before the elementwise ops are raised.
void count_iterations(ir::Graph& graph);

void raise_control_flow(ir::Graph& graph, Target& target);

}  // namespace regraft::onnx
