// New graphs that are cut or derived from one.
#include <algorithm>
#include <unordered_set>

#include "edit/lowered.h"
#include "ir/copy.h"
#include "ir/emit.h"
#include "ir/lookup.h"
#include "ir/order.h"
#include "passes/lower.h"
#include "regraft/graph.h"
#include "regraft/message.h"
#include "regraft/named.h"

namespace regraft {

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
  for (const Tensor input : inputs) part->inputs.emplace_back(name_among(graph_->inputs, input), mapping.at(input));
  for (const Tensor output : outputs)
    part->outputs.emplace_back(name_among(graph_->outputs, output), mapping.at(output));
  part->invalidate_facts();
  return part;
}

Graph Graph::lower() const {
  Tensors feeds;
  std::vector<Facts> facts;
  std::vector<std::pair<std::string, Type>> inputs;
  for (const auto& [name, input] : graph_->inputs) {
    feeds.push_back(input);
    facts.push_back(facts_for(inputs.emplace_back(name, input->declared).second));
  }
  const std::shared_ptr<ir::Graph> snapshot = ir::snapshot(*graph_, feeds, values_of(graph_->outputs), {});
  restructure(*snapshot);
  return graph_from_lowered(regraft::lower(*snapshot, facts).graph, *graph_, inputs, keys_of(graph_->outputs));
}

}  // namespace regraft
