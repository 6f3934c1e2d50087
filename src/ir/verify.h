#pragma once

#include "ir/graph.h"

namespace regraft::ir {

/// Throws unless the live part of a lowered graph is well formed: core ops alone, edges that stay in their region and
/// that both ends know of, no cycle, types that the ops' rules agree with, and regions that fit their nodes.
void verify(const Graph& graph);

}  // namespace regraft::ir
