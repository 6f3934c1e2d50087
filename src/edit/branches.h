#pragma once

#include "ir/graph.h"

namespace regraft {

/// Graph::fold_branches for one graph or draft. It leaves alone the bodies of the nodes that stay.
int64_t fold_constant_branches(ir::Graph& graph);

}  // namespace regraft
