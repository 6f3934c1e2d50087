// The command that writes a model with fewer nodes.
#include <algorithm>
#include <map>

#include "cli/output.h"
#include "cli/parsing.h"
#include "regraft/inspect.h"

namespace regraft::cli {
namespace {

/// Those in calls, loops and branches too, but not the inputs and what is stored.
std::map<std::string, int64_t> count_computed(const Graph& graph) {
  std::map<std::string, int64_t> counts;
  for (const Node node : graph.select({})) {
    const bool is_leaf = !node.outputs().empty() && role_of(node.outputs()[0]) != TensorRole::computed;
    if (!is_leaf && node.op() != "return") ++counts[node.op()];
  }
  return counts;
}

void print_changes(const std::map<std::string, int64_t>& before, const std::map<std::string, int64_t>& after) {
  std::map<std::string, std::pair<int64_t, int64_t>> both;
  for (const auto& [op, count] : before) both[op].first = count;
  for (const auto& [op, count] : after) both[op].second = count;
  std::vector<Row> rows{{"op", "before", "after"}};
  std::pair<int64_t, int64_t> total;
  for (const auto& [op, counts] : both) {
    total = {total.first + counts.first, total.second + counts.second};
    if (counts.first != counts.second)
      rows.push_back({op, std::to_string(counts.first), std::to_string(counts.second)});
  }
  rows.push_back({"all", std::to_string(total.first), std::to_string(total.second)});
  print_table(rows);
}

}  // namespace

void simplify(const SimplifyArguments& arguments) {
  Graph graph = load_model(arguments.model);
  const NamedTensors outputs = choose_outputs(graph, arguments.fetches);
  if (!arguments.fetches.empty()) {
    for (const auto& [name, output] : graph.outputs()) graph.remove_output(name);
    for (const auto& [name, output] : outputs) graph.set_output(name, output);
    graph.prune();
  }
  const auto [feeds, sources] = load_feeds(graph, arguments.feeds);
  check_destination(arguments.output, 1, sources);
  destination_of(arguments.output, arguments.saving.format);
  const std::map<std::string, int64_t> before = count_computed(graph);
  const ConvertOptions& saving = arguments.saving;
  graph.simplify({.verify = saving.verify, .feeds = feeds, .rtol = saving.rtol, .atol = saving.atol});
  const std::string outcome = save_checked(graph, arguments.model, arguments.output, saving, feeds);
  print_changes(before, count_computed(graph));
  print(outcome);
}

}  // namespace regraft::cli
