#include "edit/partial_inference.h"

#include <algorithm>
#include <unordered_set>

#include "ir/emit.h"

namespace regraft {

PartialInference::PartialInference(const ir::Nodes& nodes) : scratch_(nodes.front()->graph().evaluator()) {
  const std::unordered_set<const ir::Node*> members(nodes.begin(), nodes.end());
  for (const ir::Node* node : nodes) {
    for (const Tensor output : node->outputs()) outputs_.push_back(output);
    for (const Tensor input : node->inputs()) {
      if (input && !members.contains(&input->producer()) && !twins_.contains(input)) add_operand(input);
    }
  }
  ir::copy_nodes(nodes, scratch_, twins_);
  scratch_.invalidate_facts();
  scratch_.refresh_facts();
}

void PartialInference::add_operand(Tensor operand) {
  // A format may need to see that it is a variable.
  if (ir::Node& producer = operand->producer(); producer.cell && producer.inputs().empty()) {
    ir::copy_nodes({&producer}, scratch_, twins_);
    return;
  }
  const Facts& facts = operand->facts();
  has_lost_facts_ |= facts.elements || operand->failure;
  const Tensor twin = facts.known ? constant(scratch_, facts.known) : scratch_.add_parameter();
  twin->declared = facts.type;
  twins_.emplace(operand, twin);
}

bool PartialInference::is_complete() const {
  return !has_lost_facts_ && std::ranges::none_of(outputs_, [&](Tensor x) { return twins_.at(x)->failure != nullptr; });
}

void PartialInference::adopt() const {
  for (const Tensor output : outputs_) {
    output->set_facts(facts_of(output));
    output->failure = twins_.at(output)->failure;
  }
}

Tensor stand_in(ir::Graph& lowered, const Facts& facts) {
  if (facts.known) return constant(lowered, facts.known);
  if (facts.type.dtype == DType::unknown) return {};
  return lowered.add_parameter({facts_for(facts.type).type, {}, facts.elements});
}

void infer_added(const ir::Nodes& nodes) {
  if (nodes.empty()) return;
  ir::Graph& graph = nodes.front()->graph();
  try {
    // Most of a graph can wait to be inferred with the rest.
    if (2 * nodes.size() < graph.id_limit()) {
      if (const PartialInference inference(nodes); inference.is_complete()) return inference.adopt();
    }
  } catch (...) {
    // A user's lowering may be interrupted.
    graph.invalidate_facts();
    throw;
  }
  graph.invalidate_facts();
}

}  // namespace regraft
