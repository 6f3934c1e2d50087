#include "train/weights.h"

#include <fnmatch.h>

#include <algorithm>

#include "api/training.h"
#include "ir/lookup.h"
#include "ir/order.h"
#include "regraft/message.h"
#include "regraft/named.h"

namespace regraft::optim {
namespace {

bool is_pattern(const Graph& graph, const Selector& selector) {
  const auto* name = std::get_if<std::string>(&selector);
  return name && !graph.contains(*name) && name->find_first_of("*?[") != std::string::npos;
}

Tensors matches(const NamedTensors& candidates, const std::string& pattern) {
  Tensors found;
  for (const auto& [name, tensor] : candidates) {
    if (fnmatch(pattern.c_str(), name.c_str(), FNM_NOESCAPE) == 0) found.push_back(tensor);
  }
  return found;
}

/// A frozen model has its weights among these. TensorFlow's go by the name of their node, without the `:0`.
NamedTensors float_constants(const Graph& graph) {
  NamedTensors constants;
  for (const ir::Node* node : graph->nodes()) {
    if (node->role != ir::Role::constant) continue;
    const Array value = node->cell->read();
    if (!is_inexact(value.dtype()) || value.rank() == 0) continue;
    const std::string& name = node->output()->name();
    constants.emplace_back(name == node->name() + ":0" ? node->name() : name, node->output());
  }
  return constants;
}

Tensors weights_matching(const Graph& graph, const std::string& pattern) {
  NamedTensors weights = graph.weights();
  for (const auto& [name, tensor] : graph.weights()) {
    if (name.ends_with(":0")) weights.emplace_back(name.substr(0, name.size() - 2), tensor);
  }
  const Tensors found = matches(weights, pattern);
  return found.empty() ? matches(float_constants(graph), pattern) : found;
}

Tensors match(const Graph& graph, const std::string& pattern) {
  Tensors found = weights_matching(graph, pattern);
  if (!found.empty()) return found;
  fail(Error::Kind::not_found, "no weight matches {}; {}", quote(pattern),
       graph.weights().empty() ? "the graph has only constants, and none of those does"
                               : "the weights are " + quote_names(graph.weights()));
}

Tensors select(const Graph& graph, const Selector& selector) {
  if (is_pattern(graph, selector)) return match(graph, std::get<std::string>(selector));
  const auto* name = std::get_if<std::string>(&selector);
  const Tensor tensor = name ? graph[*name] : std::get<Tensor>(selector);
  ir::check_member(*graph.operator->(), tensor);
  if (!tensor->producer().cell) fail("{} is not a weight or a constant, so it cannot be trained", tensor);
  if (!is_inexact(tensor.dtype())) fail(Error::Kind::dtype, "{} is not a float, so it cannot be trained", tensor);
  return {tensor};
}

/// The state that the selectors name or match, frozen weights among it.
std::unordered_set<Tensor> select_state(const Graph& graph, const std::vector<Selector>& selectors) {
  std::unordered_set<Tensor> selected;
  for (const Selector& selector : selectors) {
    const Tensors found =
        is_pattern(graph, selector) ? matches(graph.state(), std::get<std::string>(selector)) : select(graph, selector);
    selected.insert(found.begin(), found.end());
  }
  return selected;
}

}  // namespace

Choice choose_weights(const Graph& graph, const StepOptions& options) {
  std::unordered_set<Tensor> left_out;
  for (const Selector& selector : options.freeze) {
    // What is frozen already may be frozen again.
    const Tensors found = is_pattern(graph, selector) && !select_state(graph, {selector}).empty()
                              ? weights_matching(graph, std::get<std::string>(selector))
                              : select(graph, selector);
    left_out.insert(found.begin(), found.end());
  }
  Choice choice;
  const StoredNames names(*graph.operator->());
  const auto add = [&](Tensor tensor) {
    if (left_out.insert(tensor).second) choice.weights.emplace_back(names[tensor], tensor);
  };
  if (!options.weights) {
    for (const auto& [name, tensor] : graph.weights()) add(tensor);
  }
  for (const Selector& selector : options.weights.value_or(std::vector<Selector>())) {
    const Tensors selected = select(graph, selector);
    std::ranges::for_each(selected, add);
    if (!is_pattern(graph, selector)) choice.required.insert(selected[0]);
  }
  if (!choice.weights.empty()) return choice;
  fail("there is nothing to train: {}", options.weights || !options.freeze.empty()
                                            ? "no weight was chosen"
                                            : "the graph has no weights; name the constants to train in `weights`");
}

Node hold_statistics(Node step, const StepOptions& options) {
  const Graph graph = step.graph();
  const std::unordered_set<Tensor> frozen = select_state(graph, options.freeze);
  std::unordered_set<Tensor> chosen;
  bool leaves_out = false;
  if (options.weights) {
    chosen = select_state(graph, *options.weights);
    for (const auto& [name, weight] : choose_weights(graph, {.weights = options.weights}).weights)
      chosen.insert(weight);
    leaves_out = std::ranges::any_of(graph.weights(), [&](const auto& each) { return !chosen.contains(each.second); });
  }
  for (ir::Node* node : ir::ancestors({step.operator->()})) {
    if (node->role != ir::Role::state) continue;
    if (frozen.contains(node->output()) || (leaves_out && !chosen.contains(node->output())))
      step->add_control_input(*node);
  }
  return step;
}

}  // namespace regraft::optim
