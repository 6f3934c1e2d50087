#pragma once

#include "ir/graph.h"

// Rewrites a lowered graph in place, regions included, into ops that TensorFlow runs on a CPU. The two steps are the
// `optimize` and the `raise` of an ExportTarget, which stores weights in their new arrangement in between.
namespace regraft::tf {

/// Raises or decomposes the composites, convolutions and pools, and cancels the transposes that this puts around them.
void put_channels_last(ir::Graph& lowered);

/// Raises all other ops. Afterwards every node is a standard op, a leaf, an assignment or control flow.
void raise_all(ir::Graph& lowered);

}  // namespace regraft::tf
