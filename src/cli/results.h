#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/commands.h"

// From tensors to what the user gets: a file, or a summary.
namespace regraft::cli {

/// Refuses, before any work is done, a destination that is one of the files being read or cannot hold `count` arrays.
void check_destination(const std::optional<std::string>& path, size_t count, const std::vector<std::string>& sources);

NamedArrays compute(const Graph& graph, const NamedTensors& tensors, const Feeds& feeds,
                    const RunOptions& options = {});

/// Writes an .npz or .npy file, or prints a line for each array if there is no path.
void deliver(const NamedArrays& arrays, const std::optional<std::string>& path);

/// Calls `regraft::convert`, and returns a line that says what it checked.
std::string save_checked(const Graph& graph, const ModelArguments& source, const std::string& path,
                         ConvertOptions options, const Feeds& feeds);

}  // namespace regraft::cli
