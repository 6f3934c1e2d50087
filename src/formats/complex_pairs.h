#pragma once

#include "ir/graph.h"

// For formats without complex arithmetic: a complex tensor becomes a real one, with its parts along a new last axis.
namespace regraft {

bool has_complex_values(const ir::Graph& graph);

/// Rewrites a lowered and simplified graph in place, with its interface and the contents of its cells.
void complex_to_pairs(ir::Graph& lowered);

/// The same for the inputs and the stored tensors of the private graph that the lowered one is to be put into.
void retype_leaves_as_pairs(ir::Graph& graph);

}  // namespace regraft
