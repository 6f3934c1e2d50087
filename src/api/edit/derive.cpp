// New graphs that are cut or derived from one.
#include <algorithm>
#include <unordered_set>

#include "array/fail.h"
#include "graph/copy.h"
#include "graph/emit.h"
#include "graph/lookup.h"
#include "graph/order.h"
#include "regraft/graph.h"
#include "transform/lower.h"
#include "transform/prune.h"

namespace regraft {
namespace {

/// Lists `tensor` under the name that `original` has in the interface of its graph, or else under its own.
void declare(NamedTensors& interface, const NamedTensors& original_interface, Tensor original, Tensor tensor) {
  const auto found = std::ranges::find(original_interface, original, &NamedTensors::value_type::second);
  interface.emplace_back(found == original_interface.end() ? original->name() : found->first, tensor);
}

}  // namespace

Graph Graph::extract(const Tensors& inputs, const Tensors& outputs) const {
  std::unordered_set<Tensor> cut;
  ir::Nodes roots;
  for (const Tensor input : inputs) {
    ir::check_member(*graph_, input);
    if (!cut.insert(input).second) fail("{} is among the inputs twice", input);
    if (input->producer().role == ir::Role::input) roots.push_back(&input->producer());
  }
  for (const Tensor output : outputs) {
    ir::check_member(*graph_, output);
    if (!cut.contains(output)) roots.push_back(&output->producer());
  }
  ir::Nodes nodes = ir::ancestors(roots, cut);
  std::ranges::sort(nodes, {}, &ir::Node::id);
  for (const ir::Node* node : nodes) {
    if (node->role == ir::Role::input && !cut.contains(node->output()))
      fail("the outputs also depend on {}; add it to the inputs", node->output());
  }

  Graph part;
  ir::TensorMap mapping;
  for (const Tensor input : inputs) {
    if (input->producer().role == ir::Role::input) continue;
    check_operand(input);
    mapping[input] = part.input(input.name(), input.shape(), input.dtype());
  }
  ir::transplant(nodes, *part.graph_, mapping);
  part->inputs.clear();
  for (const Tensor input : inputs) declare(part->inputs, graph_->inputs, input, mapping.at(input));
  for (const Tensor output : outputs) declare(part->outputs, graph_->outputs, output, mapping.at(output));
  part->invalidate_facts();
  return part;
}

Graph Graph::lower() const {
  Graph result;
  Tensors feeds;
  Tensors fetches;
  std::vector<Facts> facts;
  for (const auto& [name, input] : graph_->inputs) {
    feeds.push_back(input);
    facts.push_back(facts_for(input->declared));
    result.input(name, input->declared.shape, input->declared.dtype);
  }
  for (const auto& [name, output] : graph_->outputs) fetches.push_back(output);
  const std::shared_ptr<ir::Graph> snapshot = ir::snapshot(*graph_, feeds, fetches, {});
  restructure(*snapshot);
  const std::shared_ptr<ir::Graph> lowered = regraft::lower(*snapshot, facts).graph;
  // A model's own assignments are no part of its outputs.
  lowered->exit().clear_control_inputs();
  regraft::prune(*lowered);

  ir::TensorMap mapping;
  for (size_t i = 0; i < feeds.size(); ++i) mapping[lowered->parameters()[i]] = result->inputs[i].second;
  ir::Nodes nodes = ir::live_nodes(*lowered);
  std::erase_if(nodes, [](const ir::Node* node) { return node->role == ir::Role::input; });
  std::unordered_map<const Cell*, std::string> names;
  for (const ir::Node* node : graph_->nodes()) {
    if (node->cell) names[node->cell.get()] = node->output()->name();
  }
  for (const auto& [name, weight] : graph_->weights()) names[weight->producer().cell.get()] = name;

  for (ir::Node* copy : ir::copy_nodes(nodes, *result.graph_, mapping)) {
    const auto name = names.find(copy->cell.get());
    result->name_after(*copy, name == names.end() ? copy->op : name->second);
    if (copy->cell) copy->cell = std::make_shared<Cell>(copy->cell->read());
    // Its regions point to the graph that they were built in.
    if (!copy->regions.empty()) copy->extra = lowered;
  }
  for (size_t i = 0; i < fetches.size(); ++i)
    result->outputs.emplace_back(graph_->outputs[i].first, mapping.at(lowered->results()[i]));
  result->invalidate_facts();
  return result;
}

}  // namespace regraft
