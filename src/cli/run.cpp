// The commands that are little more than one call: run and diff.
#include "cli/output.h"
#include "cli/parsing.h"
#include "regraft/message.h"
#include "regraft/named.h"

namespace regraft::cli {
namespace {

/// Under the same signature, if it has that.
Graph load_counterpart(const std::string& path, const ModelArguments& model) {
  try {
    return load(path, {.signature = model.signature});
  } catch (const Error&) {
    if (!model.signature) throw;
    return load(path);
  }
}

}  // namespace

void run(const RunArguments& arguments) {
  const Graph graph = load_model(arguments.model);
  const NamedTensors fetches = choose_outputs(graph, arguments.fetches);
  const auto [feeds, sources] = load_feeds(graph, arguments.feeds);
  check_destination(arguments.output, fetches.size(), sources);
  if (!arguments.top && !arguments.labels)
    return deliver(compute(graph, fetches, feeds, arguments.run), arguments.output);

  if (fetches.size() > 1)
    throw UsageError(
        text("--top and --labels are for one tensor; choose it with --fetch from {}", quote_names(fetches)));
  const auto labels = arguments.labels ? data::read_labels(*arguments.labels) : std::vector<std::string>();
  NamedTensors wanted = fetches;
  if (const auto floats = as_floats(graph, fetches[0]); floats != fetches[0]) wanted.push_back(floats);
  const NamedArrays arrays = compute(graph, wanted, feeds, arguments.run);
  const auto examples =
      explain::top_classes(wanted.back().second, arrays.back().second, arguments.top.value_or(5), labels);
  if (arguments.output) deliver({arrays[0]}, arguments.output);
  for (size_t i = 0; i < examples.size(); ++i) {
    if (examples.size() > 1) print(text("example {} of {}:", i + 1, examples.size()));
    for (const explain::Prediction& prediction : examples[i]) print(to_string(prediction));
  }
}

void diff(const DiffArguments& arguments) {
  Graph graph = load_model(arguments.model);
  const bool has_record = data::holds_arrays(arguments.other);
  if (!has_record || !arguments.fetches.empty()) {
    const NamedTensors outputs = choose_outputs(graph, arguments.fetches);
    for (const auto& [name, output] : graph.outputs()) graph.remove_output(name);
    for (const auto& [name, output] : outputs) graph.set_output(name, output);
  }
  DiffOptions options = arguments.options;
  options.feeds = load_feeds(graph, arguments.feeds).feeds;
  const Diff result = has_record ? regraft::diff(graph, data::read_arrays(arguments.other), options)
                                 : regraft::diff(graph, load_counterpart(arguments.other, arguments.model), options);
  print_lines(to_string(result));
  if (const Comparison* first = result.first()) {
    fail("{} and {} differ, first at {}", arguments.model.path, arguments.other, quote(first->name));
  }
}

}  // namespace regraft::cli
