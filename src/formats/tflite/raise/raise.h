#pragma once

#include "formats/tflite/model.h"
#include "ir/graph.h"

namespace regraft::tflite {

/// Rewrites a lowered graph into built-in ops, constants, loops and branches.
/// `inputs` has the grid that a TFLite file gave each parameter, if any.
void raise_to_builtins(ir::Graph& lowered, const std::vector<Quantization>& inputs);

}  // namespace regraft::tflite
