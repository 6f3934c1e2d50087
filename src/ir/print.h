#pragma once

#include <string>

#include "ir/graph.h"

namespace regraft::ir {

/// The text form of a graph, for reading: a line for each node, after those that it reads, with regions nested.
/// A value without a name is numbered. Of a lowered graph, only what is live is shown.
std::string to_text(const Graph& graph);

}  // namespace regraft::ir
