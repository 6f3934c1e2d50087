#pragma once

#include <unordered_set>

#include "ir/graph.h"

namespace regraft {

/// Graph::fold_batch_norms into the previous layers of one graph or draft, and also a plain shift or factor if that
/// saves a node.
int64_t fold_scales_and_shifts(ir::Graph& graph, const std::unordered_set<Tensor>& assigned);

}  // namespace regraft
