#pragma once

#include <string>

#include "ir/graph.h"

namespace regraft::onnx {

/// Whether the file looks like an ONNX model, even a damaged one. Reads only a few bytes.
bool recognizes(const std::string& path);

/// Fills an empty graph. An op that regraft cannot run is no error until it has to.
void read(const std::string& path, ir::Graph& graph);

}  // namespace regraft::onnx
