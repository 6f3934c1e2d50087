#include "formats/carried_state.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "autodiff/dependence.h"
#include "ir/order.h"
#include "ops/state.h"
#include "ops/training.h"

namespace regraft {

std::vector<std::shared_ptr<Cell>> return_carried_state(ir::Graph& lowered) {
  ir::Nodes assignments = lowered.exit().control_inputs();
  std::erase_if(assignments, [](const ir::Node* effect) { return !effect->is(ops::assign_op); });
  std::vector<std::shared_ptr<Cell>> carried;
  // The new value of one variable may depend on another.
  for (bool has_grown = !assignments.empty(); has_grown;) {
    const ir::Nodes nodes = ir::ancestors_of(lowered.results());
    TensorSet needed(lowered.results().begin(), lowered.results().end());
    spread_backwards(nodes, needed, Edges::elements);
    std::unordered_set<const Cell*> read;
    for (const ir::Node* node : nodes) {
      if (node->is(variable_op) && needed.contains(node->output())) read.insert(node->cell.get());
    }
    has_grown = false;
    for (const ir::Node* assignment : assignments) {
      if (!read.contains(assignment->cell.get()) || std::ranges::count(carried, assignment->cell) > 0) continue;
      carried.push_back(assignment->cell);
      lowered.exit().add_input(assignment->input(0));
      has_grown = true;
    }
  }
  return carried;
}

void declare_carried_state(ir::Node& leaf, std::string name, Tensor next) {
  ir::Graph& graph = leaf.graph();
  const auto is_among = [](const ir::NamedTensors& tensors, const std::string& key) {
    return std::ranges::count(tensors, key, &ir::NamedTensors::value_type::first) > 0;
  };
  const std::string prefix(ops::kNextPrefix);
  while (is_among(graph.inputs, name) || is_among(graph.outputs, name) || is_among(graph.outputs, prefix + name))
    name += '_';
  leaf.output()->declared = Type::of(leaf.cell->read());
  static_cast<ir::Operation&>(leaf) = {
      .op = std::string(ir::input_op.name), .def = &ir::input_op, .role = ir::Role::input};
  graph.inputs.emplace_back(name, leaf.output());
  graph.outputs.emplace_back(prefix + name, next);
}

}  // namespace regraft
