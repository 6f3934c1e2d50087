#pragma once

#include "ir/graph.h"

namespace regraft {

/// The Rewrite that makes a `recurrent` op of a loop that steps a plain cell, a GRU or an LSTM along a sequence.
/// It reads the cell's formula, so it does not matter how the products are split or joined, or who wrote the loop.
/// Stacked cells become a layer each. A mask takes a running sum and a sort, which a target may lack.
Tensors recognize_recurrence(const ir::Node& node, bool with_masks);

}  // namespace regraft
