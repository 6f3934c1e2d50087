#pragma once

#include "ir/graph.h"

// Moves work across the borders of the regions of a lowered graph. Simplify afterwards.
namespace regraft {

/// Loop-invariant code motion (LICM), for the nodes that cannot fail.
void hoist_invariants(ir::Graph& graph);

/// A loop that adds a product of a few rows to a large matrix, as the gradient of a recurrent layer's weights does,
/// spends its time moving that matrix. This collects the rows of several iterations, and adds their product at once.
void batch_outer_products(ir::Graph& graph);

/// A variable has one value for the whole run, so a region can read it itself, and then prepare it ahead of the run.
void read_variables_in_regions(ir::Graph& graph);

}  // namespace regraft
