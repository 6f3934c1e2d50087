#pragma once

#include "ir/graph.h"

// Core lists as TensorLists. Both read a hole as zeros, but TensorFlow has no op that copies holes or makes new ones.
namespace regraft::tf {

/// Rewrites each `list_splice` in a lowered graph into simpler list ops.
void expand_splices(ir::Graph& lowered);

/// The rewrite that turns the other list ops into standard ones.
Tensors raise_list_op(const ir::Node& node);

}  // namespace regraft::tf
