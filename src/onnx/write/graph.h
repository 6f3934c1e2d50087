#pragma once

#include "graph/graph.h"
#include "onnx/write/storage.h"

namespace regraft::onnx {

/// Fills the draft's empty graph from one that `prepare_export` gave. With `keeps_defaults`, an initializer that was
/// also an input stays one.
void write_graph(const ir::Graph& prepared, bool keeps_defaults, Draft& draft);

}  // namespace regraft::onnx
