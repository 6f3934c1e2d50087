#pragma once

#include "formats/onnx/write/storage.h"
#include "formats/raise.h"

namespace regraft::onnx {

/// Fills the model's empty graph from one that `prepare_export` gave. With `keeps_defaults`, an initializer that was
/// also an input stays one.
void write_graph(const ir::Graph& prepared, bool keeps_defaults, raising::Target& target, ExportedModel& exported);

}  // namespace regraft::onnx
