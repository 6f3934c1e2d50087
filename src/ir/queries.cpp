#include "ir/queries.h"

#include <algorithm>
#include <unordered_set>

#include "ir/order.h"

namespace regraft {

NodeKind Dialect::kind_of(const ir::Node& /*node*/) const { return NodeKind::other; }
std::optional<LinearLayer> Dialect::as_linear(const ir::Node& /*node*/) const { return {}; }
std::optional<BatchNormLayer> Dialect::as_batch_norm(const ir::Node& /*node*/) const { return {}; }

std::optional<LinearLayer> LinearLayer::of_matmul(Tensor weights, bool is_transposed, bool takes_bias) {
  if (weights.rank() != 2) return {};
  return LinearLayer{is_transposed ? 0 : 1, is_transposed ? 1 : 0, -1, takes_bias};
}

namespace ir {

Nodes predecessors(const Node& node) {
  Nodes nodes;
  for (const Tensor input : node.inputs()) {
    if (input) nodes.push_back(&input->producer());
  }
  nodes.insert(nodes.end(), node.control_inputs().begin(), node.control_inputs().end());
  return nodes;
}

Nodes successors(const Node& node) {
  Nodes nodes;
  for (const Tensor output : node.outputs()) nodes.insert(nodes.end(), output->users().begin(), output->users().end());
  nodes.insert(nodes.end(), node.control_users().begin(), node.control_users().end());
  return nodes;
}

Nodes nodes_behind(const NamedTensors& tensors) {
  Nodes roots;
  for (const auto& [name, tensor] : tensors) roots.push_back(&tensor->producer());
  return ancestors(roots);
}

bool is_declared_output(Tensor tensor) {
  return std::ranges::count(tensor->graph().outputs, tensor, &NamedTensors::value_type::second) > 0;
}

bool is_used(Tensor tensor) { return !tensor->users().empty() || is_declared_output(tensor); }

bool holds_within(const Node& outermost, bool (*test)(const Node&)) {
  std::unordered_set<const Graph*> seen;
  for (std::vector<const Node*> pending{&outermost}; !pending.empty();) {
    const Node& node = *pending.back();
    pending.pop_back();
    if (test(node)) return true;
    for (const Region& region : node.regions) {
      if (seen.insert(region.graph.get()).second) std::ranges::copy(region.graph->nodes(), back_inserter(pending));
    }
  }
  return false;
}

bool changes_state(const Node& node) {
  return holds_within(node,
                      [](const Node& inner) { return inner.dialect && inner.dialect->updated_inputs(inner) > 0; });
}

std::string prefix_of(const std::string& scope) { return scope.empty() || scope.ends_with('/') ? scope : scope + '/'; }

}  // namespace ir
}  // namespace regraft
