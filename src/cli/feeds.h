#pragma once

#include <string>
#include <vector>

#include "cli/commands.h"

namespace regraft::cli {

struct LoadedFeeds {
  Feeds feeds;
  /// The files that they came from.
  std::vector<std::string> paths;
};

/// Reads `--inputs`, then each `-i`, which overrides it.
LoadedFeeds load_feeds(const Graph& graph, const FeedArguments& arguments);

}  // namespace regraft::cli
