#pragma once

#include "ir/graph.h"

namespace regraft {

/// Dead code elimination (DCE) on a lowered graph: of nodes, loop variables, branch results and captures.
void prune(ir::Graph& graph);

}  // namespace regraft
