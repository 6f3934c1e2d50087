#include "nn/added_losses.h"

#include <algorithm>
#include <unordered_set>

namespace regraft::ops {

ir::Nodes nodes_before(ir::Nodes nodes) {
  std::unordered_set<const ir::Node*> seen(nodes.begin(), nodes.end());
  for (size_t next = 0; next < nodes.size(); ++next) {
    const ir::Node& node = *nodes[next];
    for (size_t i = 0; i < node.inputs().size(); ++i) {
      const Tensor input = node.input(i);
      const bool leads_on = input && (node.dialect || (node.def->differentiable.contains(i) &&
                                                       (is_float(input.dtype()) || input.dtype() == DType::unknown)));
      if (leads_on && seen.insert(&input->producer()).second) nodes.push_back(&input->producer());
    }
  }
  std::ranges::sort(nodes, {}, &ir::Node::id);
  return nodes;
}

bool adds_loss(const ir::Node& node) {
  const auto* rules = dynamic_cast<const AddedLossRules*>(node.dialect.get());
  return rules && rules->adds_loss(node);
}

ir::Nodes added_losses(Tensor loss) {
  const ir::Nodes before = nodes_before({&loss->producer()});
  const auto is_before = [&](const ir::Node* node) {
    return std::ranges::binary_search(before, node->id(), {}, &ir::Node::id);
  };
  ir::Nodes added;
  for (ir::Node* node : loss->graph().nodes()) {
    if (is_before(node) || !adds_loss(*node) || node->input(0) == loss) continue;
    const auto is_shared = [&](const ir::Node* other) { return other->dialect == node->dialect && is_before(other); };
    if (std::ranges::any_of(nodes_before({node}), is_shared)) added.push_back(node);
  }
  return added;
}

}  // namespace regraft::ops
