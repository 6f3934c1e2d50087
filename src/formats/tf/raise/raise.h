#pragma once

#include "ir/graph.h"
#include "passes/simplify.h"

// Rewrites a lowered graph in place, regions included, into ops that TensorFlow runs on a CPU. The two steps are the
// `optimize` and the `raise` of an ExportTarget, which stores weights in their new arrangement in between.
namespace regraft::tf {

/// Raises or decomposes the composites, convolutions and pools, and cancels the transposes that this puts around them.
void put_channels_last(ir::Graph& lowered);

/// Raises all other ops.
///
/// Afterwards every node is a `standard_op`, or else structural: an input, a constant, a variable, an assignment, a
/// list op or control flow. `structure` is offered each of those, and may replace it by any mix of standard ops and
/// core ops, which are raised in their turn.
void raise_ops(ir::Graph& lowered, const Rewrite& structure = {});
/// That, with the lists.
void raise_all(ir::Graph& lowered);

}  // namespace regraft::tf
