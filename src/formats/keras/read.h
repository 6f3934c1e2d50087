#pragma once

#include <string>

#include "ir/graph.h"

namespace regraft::keras {

/// Whether the path leads to an HDF5 file, or to a .keras archive or the folder that one unpacks to.
bool recognizes(const std::string& path);

/// Fills an empty graph with a node for each call of a layer. Nothing in the file is executed.
void read(const std::string& path, ir::Graph& graph);

}  // namespace regraft::keras
