#include "cli/commands.h"
#include "cli/feeds.h"
#include "cli/parsing.h"
#include "cli/results.h"
#include "cli/saving.h"
#include "cli/terminal.h"

namespace regraft::cli {

void convert(const ConvertArguments& arguments) {
  Graph graph = load_model(arguments.model);
  SaveOptions options;
  if (!arguments.fetches.empty()) {
    options.outputs = look_up(graph, arguments.fetches);
    set_outputs(graph, *options.outputs);
  }
  const auto [feeds, sources] = load_feeds(graph, arguments.feeds);
  check_destination(arguments.output, 1, sources);
  print(save_checked(graph, arguments.model, arguments.output, arguments.saving, feeds, options));
}

}  // namespace regraft::cli
