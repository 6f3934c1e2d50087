#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "ir/graph.h"

// Every change to a lowered graph is a named pass, so that it can be watched.
namespace regraft {

struct Pass {
  std::string_view name;
  std::function<void(ir::Graph&)> run;
};

using Pipeline = std::vector<Pass>;

/// `simplify`, with a rewrite that is tried first on each node.
Pass rewriting(std::string_view name, std::function<Tensors(const ir::Node&)> rewrite = {});

/// After each pass, prints the graph to standard error if `REGRAFT_DUMP_IR` is `all` or lists the pass's name, and
/// verifies it if `REGRAFT_VERIFY_IR` is 1.
void run_passes(ir::Graph& graph, const Pipeline& pipeline);

}  // namespace regraft
