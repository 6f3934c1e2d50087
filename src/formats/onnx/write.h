#pragma once

#include <string>

#include "ir/graph.h"
#include "regraft/graph.h"

namespace regraft::onnx {

/// Nodes from ONNX files are written as they were read, where the opset allows. All others are lowered and raised.
void write(ir::Graph& graph, const std::string& path, const SaveOptions& options);

/// Also writes a `training_info`, from the graph that `stateless_step` gave. The options must list the outputs.
void write_with_step(ir::Graph& graph, ir::Graph* step, const std::string& path, const SaveOptions& options);

}  // namespace regraft::onnx
