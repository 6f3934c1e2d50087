#include "cli/commands.h"
#include "cli/parsing.h"
#include "cli/results.h"
#include "cli/terminal.h"

namespace regraft::cli {

void convert(const ConvertArguments& arguments) {
  const Graph graph = load_model(arguments.model);
  ConvertOptions options = arguments.saving;
  if (!arguments.fetches.empty()) options.outputs = choose_outputs(graph, arguments.fetches);
  const auto [feeds, sources] = load_feeds(graph, arguments.feeds);
  check_destination(arguments.output, 1, sources);
  print(save_checked(graph, arguments.model, arguments.output, options, feeds));
}

}  // namespace regraft::cli
