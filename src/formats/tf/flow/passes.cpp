#include "formats/tf/flow/passes.h"

#include "formats/tf/flow/outline.h"
#include "formats/tf/nodes.h"

namespace regraft::tf {
namespace {

bool needs_rewriting(const ir::Node& node) { return updated_inputs(node) > 0 || is_switch(node) || is_merge(node); }

}  // namespace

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
