#include "api/strings.h"

#include <algorithm>
#include <unordered_set>

#include "edit/calls.h"
#include "ir/copy.h"
#include "ir/order.h"
#include "regraft/message.h"
#include "regraft/named.h"

namespace regraft {
namespace {

using TensorSet = std::unordered_set<Tensor>;

bool needs_text(const ir::Node& node) {
  return std::ranges::any_of(node.inputs(), holds_strings) || std::ranges::any_of(node.outputs(), holds_strings) ||
         (node.dialect && node.dialect->obstacle(node));
}

/// The numbers nearest to the strings `labels` that they are made from: a classifier's scores, or a table's keys.
Tensors numbers_before(Tensor labels) {
  Tensors found;
  TensorSet seen{labels};
  for (Tensors pending{labels}; !pending.empty() && found.empty();) {
    const ir::Node& node = pending.back()->producer();
    pending.pop_back();
    for (const Tensor near :
         node.output_count() > 1 && !node.dialect->obstacle(node) ? node.outputs() : node.inputs()) {
      if (!near || !seen.insert(near).second) continue;
      const ir::Node& source = near->producer();
      if (source.inputs().empty() && source.role != ir::Role::input) continue;
      (size_of(near.dtype()) > 0 ? found : pending).push_back(near);
    }
  }
  return found;
}

/// The first numbers that are made of the strings `input`, and that `results` need. `nodes` are in order.
Tensors numbers_after(Tensor input, const ir::Nodes& nodes, const Tensors& results) {
  TensorSet derived{input};
  ir::Nodes after;
  for (ir::Node* node : nodes) {
    if (std::ranges::none_of(node->inputs(), [&](Tensor x) { return derived.contains(x); })) continue;
    after.push_back(node);
    for (const Tensor output : node->outputs()) derived.insert(output);
  }
  ir::Nodes textual;
  std::ranges::copy_if(after, std::back_inserter(textual), [](const ir::Node* node) { return needs_text(*node); });
  textual = ir::ancestors(textual);
  const std::unordered_set<const ir::Node*> front(textual.begin(), textual.end());
  std::erase_if(after, [&](const ir::Node* node) { return front.contains(node); });

  std::unordered_set<const ir::Node*> waiting(after.begin(), after.end());
  const auto is_open = [&](Tensor x) {
    return derived.contains(x) &&
           (std::ranges::count(results, x) > 0 ||
            std::ranges::any_of(x->users(), [&](const ir::Node* user) { return waiting.contains(user); }));
  };
  Tensors first;
  for (const ir::Node* node : textual) std::ranges::copy_if(node->outputs(), std::back_inserter(first), is_open);
  // A lookup leaves ids in several pieces, such as masks and rows. One tensor a little further on is easier to feed.
  Tensors open = first;
  for (auto next = after.begin(); open.size() > 1 && next != after.end(); ++next) {
    waiting.erase(*next);
    std::ranges::copy((*next)->outputs(), std::back_inserter(open));
    std::erase_if(open, [&](Tensor x) { return !is_open(x); });
    if (std::ranges::any_of(open, [](Tensor x) { return is_inexact(x.dtype()); })) return first;
  }
  return open;
}

std::string quote_tensors(const Tensors& tensors) {
  std::vector<std::string> names;
  for (const Tensor tensor : tensors) names.push_back(tensor->name());
  return quote_all(names, names.size());
}

/// In order. A feed of strings counts as none.
ir::Nodes needed_for(const Tensors& results, const Tensors& feeds) {
  TensorSet fed(feeds.begin(), feeds.end());
  std::erase_if(fed, holds_strings);
  ir::Nodes roots;
  for (const Tensor result : results) {
    if (!fed.contains(result)) roots.push_back(&result->producer());
  }
  return ir::ancestors(roots, fed);
}

NamedTensors inputs_of_text(const ir::Graph& graph, const ir::Nodes& needed) {
  NamedTensors inputs = graph.inputs;
  std::erase_if(inputs, [&](const auto& input) {
    return !holds_strings(input.second) || std::ranges::count(needed, &input.second->producer()) == 0;
  });
  return inputs;
}

}  // namespace

bool holds_strings(Tensor tensor) { return tensor && tensor->declared.dtype == DType::string; }

std::optional<std::string> advice_on_strings(const ir::Graph& graph, const Tensors& results, const Tensors& feeds,
                                             AdviceFor purpose) {
  const auto takes_text = [](const auto& input) { return holds_strings(input.second); };
  if (std::ranges::none_of(results, holds_strings) &&
      (std::ranges::none_of(graph.inputs, takes_text) || inputs_of_text(graph, needed_for(results, feeds)).empty()))
    return {};
  // The tensors inside calls get the same names in a copy.
  const auto copy = std::make_shared<ir::Graph>(graph.evaluator());
  ir::TensorMap mapping;
  ir::transplant(graph.nodes(), *copy, mapping);
  for (const auto& [name, input] : graph.inputs) copy->inputs.emplace_back(name, mapping.at(input));
  for (const Tensors& tensors : {results, feeds}) {
    for (const Tensor tensor : tensors)
      copy->outputs.emplace_back(name_among(graph.outputs, tensor), mapping.at(tensor));
  }
  inline_all_calls(*copy);
  copy->invalidate_facts();
  const Tensors ends = values_of(copy->outputs);
  const Tensors wanted(ends.begin(), ends.begin() + std::ssize(results));

  if (const auto labels = std::ranges::find_if(results, holds_strings); labels != results.end()) {
    const auto& [name, tensor] = copy->outputs[labels - results.begin()];
    const Tensors numbers = numbers_before(tensor);
    return text("{} holds strings, which are not supported{}", quote(name),
                numbers.empty()
                    ? ""
                    : text("; fetch {} in its place (--fetch), which it is made from", quote_tensors(numbers)));
  }
  const ir::Nodes needed = needed_for(wanted, {ends.begin() + std::ssize(results), ends.end()});
  const NamedTensors inputs = inputs_of_text(*copy, needed);
  if (inputs.empty()) return {};
  Tensors numbers;
  for (const auto& [name, input] : inputs) {
    for (const Tensor each : numbers_after(input, needed, wanted)) {
      if (std::ranges::count(numbers, each) == 0) numbers.push_back(each);
    }
  }
  return text(
      "the model takes strings as {}, which are not supported; {} the numbers that it makes of them as {}, {} with "
      "input_shapes (--shape)",
      quote_names(inputs), purpose == AdviceFor::run ? "feed" : "it holds", quote_tensors(numbers),
      purpose == AdviceFor::run ? "or make those its inputs" : "so make those its inputs");
}

}  // namespace regraft
