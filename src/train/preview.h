#pragma once

#include <memory>

#include "ir/graph.h"

namespace regraft::train {

/// What `tensors` and `targets` lower to, with the sizes that the inputs declare, for looking inside a file's nodes.
/// Null if it takes a run to tell.
std::shared_ptr<ir::Graph> preview(const ir::Graph& graph, const Tensors& tensors, const ir::Nodes& targets = {},
                                   bool training = false);

}  // namespace regraft::train
