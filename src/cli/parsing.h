#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/commands.h"
#include "regraft/text.h"

// From the options that several commands share to what they stand for.
namespace regraft::cli {

/// In any case of letters.
bool has_extension(const std::string& path, const std::string& extension);
bool exists(const std::string& path);

Graph load_model(const ModelArguments& arguments);

/// Those that `--fetch` names, or else the model's outputs, of which there must be some.
NamedTensors choose_outputs(const Graph& graph, const std::vector<std::string>& fetches);

/// A quantised model's input or output as the floats that it stands for. Any other tensor stays as it is.
NamedTensors::value_type as_floats(const Graph& graph, const NamedTensors::value_type& named);

/// Splits each [NAME=]FILE.
std::vector<data::InputFile> parse_files(const Graph& graph, const std::vector<std::string>& arguments);

struct LoadedFeeds {
  Feeds feeds;
  /// The files that they came from.
  std::vector<std::string> paths;
};

LoadedFeeds load_feeds(const Graph& graph, const FeedArguments& arguments);

}  // namespace regraft::cli
