#include "cli/parsing.h"

#include <algorithm>
#include <charconv>

#include "cli/commands.h"
#include "regraft/message.h"

namespace regraft::cli {

std::vector<std::string> split_list(std::string_view list) {
  std::vector<std::string> items(list.empty() ? 0 : 1);
  for (const char character : list) {
    if (character == ',') {
      items.emplace_back();
    } else if (character != ' ' || !items.back().empty()) {
      items.back() += character;
    }
  }
  return items;
}

std::optional<int64_t> parse_integer(std::string_view digits) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (error != std::errc() || end != digits.data() + digits.size()) return std::nullopt;
  return value;
}

NamedTensors look_up(const Graph& graph, const std::vector<std::string>& names) {
  NamedTensors tensors;
  for (auto name = names.begin(); name != names.end(); ++name) {
    if (std::find(names.begin(), name, *name) == name) tensors.emplace_back(*name, graph[*name]);
  }
  return tensors;
}

void set_outputs(Graph& graph, const NamedTensors& outputs) {
  for (const auto& [name, output] : graph.outputs()) graph.remove_output(name);
  for (const auto& [name, output] : outputs) graph.set_output(name, output);
}

NamedTensors choose_outputs(const Graph& graph, const std::vector<std::string>& fetches) {
  NamedTensors outputs = fetches.empty() ? graph.outputs() : look_up(graph, fetches);
  if (outputs.empty()) throw Misuse("the model declares no outputs; name a tensor with --fetch");
  return outputs;
}

}  // namespace regraft::cli
