#include "formats/tf/nodes.h"

#include <algorithm>

#include "formats/tf/lower/table.h"

namespace regraft::tf {
namespace {

std::optional<size_t> forwarded_parameter(const ir::Graph& region, size_t result) {
  if (result >= region.results().size()) return std::nullopt;
  const Tensors& parameters = region.parameters();
  const auto found = std::ranges::find(parameters, original_of(region.results()[result]));
  return found == parameters.end() ? std::nullopt : std::optional<size_t>(found - parameters.begin());
}

bool is_invariant(const ir::Node& loop, size_t variable) {
  return std::ranges::all_of(loop.regions, [&](const ir::Region& region) {
    if (region.name == "body") return forwarded_parameter(*region.graph, variable) == variable;
    return region.graph->results().size() == 1 || forwarded_parameter(*region.graph, variable + 1) == variable;
  });
}

std::optional<size_t> forwarded_by_all_branches(const ir::Node& choice, size_t output) {
  std::optional<size_t> input;
  for (const ir::Region& branch : choice.regions) {
    if (output < branch.graph->results().size() && is_absent(branch.graph->results()[output])) continue;
    const std::optional<size_t> parameter = forwarded_parameter(*branch.graph, output);
    if (!parameter || (input && *input != *parameter + 1)) return std::nullopt;
    input = *parameter + 1;
  }
  return input;
}

}  // namespace

bool has_word(std::string_view words, std::string_view word) {
  for (size_t at = words.find(word); at != std::string_view::npos; at = words.find(word, at + 1)) {
    const size_t end = at + word.size();
    if ((at == 0 || words[at - 1] == ' ') && (end == words.size() || words[end] == ' ')) return true;
  }
  return false;
}

bool is_tf(const ir::Node& node) { return node.dialect && node.dialect->name() == "tf"; }

bool is_op(const ir::Node& node, std::string_view op) { return node.op == op && is_tf(node); }

bool is_op(const ir::Node& node, std::initializer_list<std::string_view> ops) {
  return std::ranges::find(ops, node.op) != ops.end() && is_tf(node);
}

ir::Nodes forward_order(const ir::Graph& graph) {
  const auto is_back_edge = [](const ir::Node& from, const ir::Node& to) {
    return is_next_iteration(from) && is_merge(to) && to.inputs().size() > 1;
  };
  std::vector<size_t> waiting(graph.id_limit());
  ir::Nodes order;
  for (ir::Node* node : graph.nodes()) {
    for (const ir::Node* before : predecessors(*node)) waiting[node->id()] += is_back_edge(*before, *node) ? 0 : 1;
    if (waiting[node->id()] == 0) order.push_back(node);
  }
  for (size_t visited = 0; visited < order.size();) {
    const ir::Node& node = *order[visited++];
    for (ir::Node* after : successors(node)) {
      if (after != &graph.exit() && !is_back_edge(node, *after) && --waiting[after->id()] == 0) order.push_back(after);
    }
  }
  return order;
}

bool is_variable(const ir::Node& node) { return is_op(node, {"VarHandleOp", "VariableV2", "Variable"}); }

size_t updated_inputs(const ir::Node& node) {
  const Lowering* row = is_tf(node) ? find_lowering(node.op) : nullptr;
  return row ? std::min(row->updates, node.inputs().size()) : 0;
}

bool assigns_variable(const ir::Node& node) {
  return updated_inputs(node) > 0 && !node.op.starts_with("TensorArray") && !node.op.starts_with("Stack");
}

bool ends_pipeline(const ir::Node& node) {
  return is_tf(node) && (node.op.starts_with("IteratorGetNext") || node.op.starts_with("QueueDequeue"));
}

bool fills_pipeline(const ir::Node& node) {
  return is_tf(node) && (node.op.starts_with("QueueEnqueue") || node.op == "MakeIterator");
}

bool is_enter(const ir::Node& node) { return is_op(node, {"Enter", "RefEnter"}); }
bool is_exit(const ir::Node& node) { return is_op(node, {"Exit", "RefExit"}); }
bool is_merge(const ir::Node& node) { return is_op(node, {"Merge", "RefMerge"}); }
bool is_next_iteration(const ir::Node& node) { return is_op(node, {"NextIteration", "RefNextIteration"}); }
bool is_switch(const ir::Node& node) { return is_op(node, {"Switch", "RefSwitch", "_SwitchN"}); }

bool is_call(const ir::Node& node) {
  if (node.regions.size() != 1) return false;
  return is_op(node, {"PartitionedCall", "StatefulPartitionedCall"}) || is_op(node, node.regions[0].name);
}

bool is_while(const ir::Node& node) { return is_op(node, {"While", "StatelessWhile"}) && node.regions.size() == 2; }
bool is_choice(const ir::Node& node) { return is_op(node, {"If", "StatelessIf", "Case", "StatelessCase"}); }
bool is_absent(Tensor result) { return is_op(original_of(result)->producer(), {"FakeParam", "OptionalNone"}); }

bool is_identity(const ir::Node& node) {
  // A Switch or a Merge is left with one input once regions have taken over its choice.
  return node.inputs().size() == 1 && (is_op(node, {"Identity", "RefIdentity"}) || is_enter(node) || is_exit(node) ||
                                       is_next_iteration(node) || is_switch(node) || is_merge(node));
}

std::optional<size_t> forwarded_input(const ir::Node& node, size_t output) {
  std::optional<size_t> input;
  if (is_identity(node)) {
    if (output == 0 || is_switch(node)) input = 0;
  } else if ((is_op(node, "IdentityN") && node.regions.empty()) || (is_while(node) && is_invariant(node, output))) {
    input = output;
  } else if (is_call(node)) {
    input = forwarded_parameter(node.region(), output);
  } else if (is_choice(node)) {
    input = forwarded_by_all_branches(node, output);
  }
  return input && *input < node.inputs().size() && node.input(*input) ? input : std::nullopt;
}

Tensor original_of(Tensor tensor) {
  while (const std::optional<size_t> input = forwarded_input(tensor->producer(), tensor->index())) {
    tensor = tensor->producer().input(*input);
  }
  return tensor;
}

Tensor definition_of(Tensor tensor, ir::Nodes* enters) {
  while (true) {
    ir::Node& node = tensor->producer();
    const std::optional<size_t> input =
        is_switch(node) && !node.inputs().empty() ? 0 : forwarded_input(node, tensor->index());
    if (!input) return tensor;
    if (enters && is_enter(node)) enters->push_back(&node);
    tensor = node.input(*input);
  }
}

}  // namespace regraft::tf
