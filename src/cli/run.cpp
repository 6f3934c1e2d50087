#include "cli/commands.h"
#include "cli/parsing.h"
#include "cli/results.h"

namespace regraft::cli {

void run(const RunArguments& arguments) {
  const Graph graph = load_model(arguments.model);
  const NamedTensors fetches = choose_outputs(graph, arguments.fetches);
  const auto [feeds, sources] = load_feeds(graph, arguments.feeds);
  check_destination(arguments.output, fetches.size(), sources);
  deliver(compute(graph, fetches, feeds), arguments.output);
}

}  // namespace regraft::cli
