#include "graph/copy.h"

#include <algorithm>

#include "graph/order.h"

namespace regraft::ir {

Nodes copy_nodes(const Nodes& nodes, Graph& target, TensorMap& mapping) {
  if (nodes.empty()) return {};
  Nodes copy_by_id(nodes.front()->graph().id_limit());
  Nodes copies;
  for (const Node* node : nodes) {
    Node& copy = target.add(*node, {}, node->output_count());
    copy.origin = node->origin;
    for (size_t i = 0; i < node->output_count(); ++i) {
      copy.output(i)->declared = node->output(i)->declared;
      mapping.emplace(node->output(i), copy.output(i));
    }
    copies.push_back(copy_by_id[node->id()] = &copy);
  }
  for (size_t i = 0; i < nodes.size(); ++i) {
    for (const Tensor input : nodes[i]->inputs()) copies[i]->add_input(input ? mapping.at(input) : Tensor());
    for (const Node* before : nodes[i]->control_inputs()) {
      if (Node* copy = copy_by_id[before->id()]) copies[i]->add_control_input(*copy);
    }
  }
  return copies;
}

std::shared_ptr<Graph> snapshot(const Graph& graph, const Tensors& feeds, const Tensors& fetches,
                                const Nodes& targets) {
  const std::unordered_set<Tensor> cut(feeds.begin(), feeds.end());
  Nodes roots;
  for (Node* target : targets) {
    if (target->output_count() != 1 || !cut.contains(target->output())) roots.push_back(target);
  }
  const size_t effects = roots.size();
  for (const Tensor fetch : fetches) {
    if (!cut.contains(fetch)) roots.push_back(&fetch->producer());
  }
  Nodes needed = ancestors(roots, cut);
  std::ranges::sort(needed, {}, &Node::id);

  auto result = std::make_shared<Graph>(graph.evaluator());
  TensorMap mapping;
  for (const Tensor feed : feeds) {
    const Tensor parameter = result->add_parameter();
    parameter->source = feed;
    mapping.emplace(feed, parameter);
  }
  const Nodes copies = copy_nodes(needed, *result, mapping);
  Nodes copy_by_id(graph.id_limit());
  for (size_t i = 0; i < needed.size(); ++i) {
    copy_by_id[needed[i]->id()] = copies[i];
    if (!needed[i]->name().empty()) result->set_name(*copies[i], needed[i]->name());
    for (size_t k = 0; k < needed[i]->output_count(); ++k) {
      const Tensor original = needed[i]->output(k);
      copies[i]->output(k)->source = original;
      if (!original->name().empty()) result->set_name(copies[i]->output(k), original->name());
    }
  }
  for (const Tensor fetch : fetches) result->exit().add_input(mapping.at(fetch));
  for (size_t i = 0; i < effects; ++i) result->exit().add_control_input(*copy_by_id[roots[i]->id()]);
  return result;
}

}  // namespace regraft::ir
