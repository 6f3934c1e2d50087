#pragma once

#include "ir/graph.h"

namespace regraft {

/// Removes from a lowered graph the nodes, loop variables, branch results and captures that nothing needs.
void prune(ir::Graph& graph);

}  // namespace regraft
