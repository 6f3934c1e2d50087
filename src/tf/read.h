#pragma once

#include <string>

#include "graph/graph.h"
#include "regraft/graph.h"

namespace regraft::tf {

/// Whether the path leads to a GraphDef, a MetaGraphDef or a SavedModel, in binary or text form.
bool recognizes(const std::string& path);

/// Fills an empty graph with the file's nodes, its variables' saved values, and its inputs and outputs.
void read(const std::string& path, const LoadOptions& options, ir::Graph& graph);

}  // namespace regraft::tf
