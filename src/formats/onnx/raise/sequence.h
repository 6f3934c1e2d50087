#pragma once

#include "formats/onnx/raise/node.h"

namespace regraft::onnx {

/// Keeps lists out of the file where tensors will do, since a loop can only carry a sequence from opset 13 on, and
/// spares the others the handling of holes where there can be none. Call it before any list op is raised.
void lighten_lists(ir::Graph& graph, Target& target);

}  // namespace regraft::onnx
