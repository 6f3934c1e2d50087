#include "passes/prune.h"

#include <algorithm>

#include "autodiff/dependence.h"
#include "ir/order.h"
#include "ops/control_flow.h"

namespace regraft {
namespace {

void prune_regions(ir::Node& node) {
  const bool is_loop = node.is(ops::while_op);
  Mask kept;
  for (const Tensor output : node.outputs()) kept.push_back(!output->users().empty());
  // A variable that nothing reads afterwards may still feed the others.
  const Mask needed = needed_inputs(node, kept, Edges::all);
  if (is_loop) std::copy_n(needed.begin(), kept.size(), kept.begin());

  const size_t first_capture = node.inputs().size() - node.captures;
  for (size_t i = kept.size(); i-- > 0;) {
    if (kept[i]) continue;
    for (const ir::Region& region : node.regions) region.graph->exit().erase_input(i);
    node.erase_output(i);
  }
  for (const ir::Region& region : node.regions) prune(*region.graph);
  for (size_t i = needed.size(); i-- > 1;) {
    if (needed[i]) continue;
    for (const ir::Region& region : node.regions) region.graph->erase_parameter(is_loop ? i : i - 1);
    node.erase_input(i);
    if (i >= first_capture) --node.captures;
  }
}

}  // namespace

void prune(ir::Graph& graph) {
  ir::remove_dead_nodes(graph);
  if (std::ranges::all_of(graph.nodes(), [](const ir::Node* node) { return node->regions.empty(); })) return;
  const ir::Nodes nodes = ir::live_nodes(graph);
  for (auto next = nodes.rbegin(); next != nodes.rend(); ++next) {
    ir::Node& node = **next;
    const auto is_unread = [](Tensor output) { return output->users().empty(); };
    if (node.role != ir::Role::input && node.control_users().empty() &&
        std::ranges::all_of(node.outputs(), is_unread)) {
      graph.remove(node);
    } else if (!node.regions.empty()) {
      prune_regions(node);
    }
  }
}

}  // namespace regraft
