#pragma once

#include "graph/graph.h"

namespace regraft::onnx {

/// An ONNX file does not say which of its tensors were trained. This tells from how each stored tensor of the main
/// graph is used, and makes it a weight or state where that is plain.
void assign_roles(const ir::Graph& graph);

}  // namespace regraft::onnx
