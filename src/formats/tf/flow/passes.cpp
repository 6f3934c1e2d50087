#include "formats/tf/flow/passes.h"

#include <algorithm>
#include <unordered_set>

#include "formats/tf/flow/outline.h"
#include "formats/tf/nodes.h"

namespace regraft::tf {
namespace {

bool needs_rewriting(const ir::Node& node) { return updated_inputs(node) > 0 || is_switch(node) || is_merge(node); }

}  // namespace

bool holds_within(const ir::Node& outermost, bool (*test)(const ir::Node&)) {
  std::unordered_set<const ir::Graph*> seen;
  for (std::vector<const ir::Node*> pending{&outermost}; !pending.empty();) {
    const ir::Node& node = *pending.back();
    pending.pop_back();
    if (test(node)) return true;
    for (const ir::Region& region : node.regions) {
      if (seen.insert(region.graph.get()).second) std::ranges::copy(region.graph->nodes(), back_inserter(pending));
    }
  }
  return false;
}

bool changes_state(const ir::Node& node) {
  return holds_within(node, [](const ir::Node& inner) { return updated_inputs(inner) > 0; });
}

void fold_control_flow(ir::Graph& graph) {
  for (ir::Node* node : graph.nodes()) {
    if (node->regions.empty() || !holds_within(*node, needs_rewriting)) continue;
    for (ir::Region& region : node->regions) {
      region.graph = copy_region(*region.graph);
      fold_control_flow(*region.graph);
    }
  }
  link_arrays(graph);
  fold_loops(graph);
  fold_branches(graph);
}

}  // namespace regraft::tf
