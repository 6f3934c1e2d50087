#pragma once

#include "ir/graph.h"

// Core lists as TensorLists. Both read a hole as zeros, but TensorFlow has no op that copies holes or makes new ones.
namespace regraft::tf {

/// Rewrites each `list_splice` in a lowered graph into simpler list ops.
void expand_splices(ir::Graph& lowered);

}  // namespace regraft::tf
