#pragma once

#include <optional>
#include <string>

#include "formats/tflite/dialect.h"
#include "ir/graph.h"

namespace regraft::tflite {

/// The file that a graph was read from, with its new weights. Nothing if more than those has changed.
std::optional<std::string> updated_file(const ir::Graph& graph);

/// Rounds the weights that a TFLite file held in fewer bits, as that would, in a private copy of a graph. Returns
/// whether there are any.
bool round_as_stored(ir::Graph& graph);

}  // namespace regraft::tflite
