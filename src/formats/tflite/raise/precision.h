#pragma once

#include <vector>

#include "formats/tflite/model.h"
#include "ir/graph.h"
#include "passes/simplify.h"

// What a graph keeps in fewer bits than float32 has. See integer_kernels.h for what becomes of it.
namespace regraft::tflite {

/// The runtime computes in float32, and would gain nothing from rounding to float16 between two ops.
Rewrite widening_halves();

/// Makes one QUANTIZE or DEQUANTIZE of each formula for 8-bit levels. `inputs` has the grids that a file gave them.
void recognize_quantizers(ir::Graph& graph, const std::vector<Quantization>& inputs);

}  // namespace regraft::tflite
