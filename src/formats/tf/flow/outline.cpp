#include "formats/tf/flow/outline.h"

#include <algorithm>
#include <unordered_set>

#include "autodiff/gradient.h"
#include "formats/tf/nodes.h"
#include "ops/control_flow.h"

namespace regraft::tf {
namespace {

/// Copies the nodes with all that messages and type inference need of them.
ir::Nodes copy_with_sources(const ir::Nodes& nodes, ir::Graph& target, ir::TensorMap& mapping) {
  ir::Nodes copies = ir::copy_nodes(nodes, target, mapping);
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (!nodes[i]->name().empty()) target.set_name(*copies[i], nodes[i]->name());
    for (const Tensor output : nodes[i]->outputs()) {
      const Tensor copy = copies[i]->output(output->index());
      copy->source = output->source;
      if (!output->name().empty()) target.set_name(copy, output->name());
    }
  }
  return copies;
}

void sort_and_deduplicate(ir::Nodes& nodes) {
  std::ranges::sort(nodes, {}, &ir::Node::id);
  nodes.erase(std::unique(nodes.begin(), nodes.end()), nodes.end());
}

}  // namespace

Outline::Outline(const std::vector<std::string>& region_names) : mappings_(region_names.size()) {
  for (const std::string& name : region_names) regions_.push_back({name, std::make_shared<ir::Graph>()});
}

size_t Outline::add_parameter(Tensor argument) {
  for (const ir::Region& region : regions_) region.graph->add_parameter();
  arguments_.push_back(argument);
  return arguments_.size() - 1;
}

Tensor Outline::inner(size_t region, Tensor outer) {
  if (!mappings_[region].contains(outer)) {
    const size_t position = add_parameter(outer);
    for (size_t i = 0; i < regions_.size(); ++i) mappings_[i].emplace(outer, regions_[i].graph->parameters()[position]);
  }
  return mappings_[region].at(outer);
}

void Outline::move(size_t region, ir::Nodes nodes) {
  std::ranges::stable_sort(nodes, {}, &ir::Node::position);
  const std::unordered_set<const ir::Node*> moving(nodes.begin(), nodes.end());
  for (const ir::Node* node : nodes) {
    for (const Tensor input : node->inputs()) {
      if (input && !moving.contains(&input->producer())) inner(region, input);
    }
  }
  copy_with_sources(nodes, *regions_[region].graph, mappings_[region]);
  moved_.insert(moved_.end(), nodes.begin(), nodes.end());
}

ir::Node& Outline::finish(const std::string& op, const ir::Node& like, Tensors inputs, const Tensors& replaced) {
  // A snapshot holds only what is needed, so a node that nothing reads is there for its effect.
  for (const ir::Region& region : regions_) {
    for (ir::Node* node : region.graph->nodes()) {
      if (node->role != ir::Role::input && successors(*node).empty()) region.graph->exit().add_control_input(*node);
    }
  }
  ir::Graph& graph = like.graph();
  inputs.insert(inputs.end(), arguments_.begin(), arguments_.end());
  ir::Node& node = graph.add({.op = op, .dialect = like.dialect, .regions = regions_}, inputs, replaced.size());
  node.origin = std::make_shared<const std::string>(like.describe());
  node.position = like.position;
  take_over_control_edges(node);
  for (ir::Node* moved : moved_) graph.remove(*moved);
  for (size_t i = 0; i < replaced.size(); ++i) {
    if (!replaced[i]) continue;
    node.output(i)->declared = replaced[i]->declared;
    ir::replace_uses(replaced[i], node.output(i));
  }
  return node;
}

void Outline::take_over_control_edges(ir::Node& replacement) const {
  const std::unordered_set<const ir::Node*> moved(moved_.begin(), moved_.end());
  const auto stays = [&](const ir::Node* node) { return !moved.contains(node); };
  ir::Nodes before;
  ir::Nodes after;
  for (const ir::Node* node : moved_) {
    std::ranges::copy_if(node->control_inputs(), back_inserter(before), stays);
    std::ranges::copy_if(node->control_users(), back_inserter(after), stays);
  }
  sort_and_deduplicate(before);
  sort_and_deduplicate(after);
  for (ir::Node* node : before) replacement.add_control_input(*node);
  for (ir::Node* node : after) {
    for (ir::Node* input : ir::Nodes(node->control_inputs())) {
      if (!stays(input)) node->erase_control_input(*input);
    }
    node->add_control_input(replacement);
  }
}

std::shared_ptr<ir::Graph> copy_region(const ir::Graph& region) {
  auto copy = std::make_shared<ir::Graph>();
  ir::TensorMap mapping;
  for (const Tensor parameter : region.parameters()) mapping.emplace(parameter, copy->add_parameter());
  ir::Nodes nodes = region.nodes();
  std::erase_if(nodes,
                [&](const ir::Node* node) { return node->output_count() > 0 && mapping.contains(node->output()); });
  const ir::Nodes copies = copy_with_sources(nodes, *copy, mapping);
  for (const Tensor result : region.results()) copy->exit().add_input(mapping.at(result));
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (std::ranges::count(nodes[i]->control_users(), &region.exit()) > 0) copy->exit().add_control_input(*copies[i]);
  }
  return copy;
}

void erase_inputs(ir::Node& node) {
  while (!node.inputs().empty()) node.erase_input(node.inputs().size() - 1);
}

void make_fail(ir::Node& node, const std::string& message) {
  node.origin = std::make_shared<const std::string>(node.describe());
  erase_inputs(node);
  static_cast<ir::Operation&>(node) = {.op = std::string(ops::fail_op.name),
                                       .def = &ops::fail_op,
                                       .params = ops::Failure{Error::Kind::unsupported, message}};
}

bool refuse_gradient(ir::Node& node, Tensor operand, std::string_view where) {
  if (!node.is(gradient_op)) return false;
  make_fail(node, text("{} lies inside {}; take the gradient with a tensor from before or after it",
                       quote(operand->name()), where));
  return true;
}

}  // namespace regraft::tf
