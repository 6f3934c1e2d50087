#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ir/graph.h"
#include "regraft/graph.h"

namespace regraft {

/// A user's graph with what the results of `lowered` need, and names for its parameters and results. Its assignments
/// are left out. Its weights are copies, under the names that they have in `source`.
Graph graph_from_lowered(const std::shared_ptr<ir::Graph>& lowered, const ir::Graph& source,
                         const std::vector<std::pair<std::string, Type>>& inputs,
                         const std::vector<std::string>& outputs);

}  // namespace regraft
