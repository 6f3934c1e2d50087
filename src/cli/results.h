#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/files/npz.h"
#include "regraft/graph.h"

// From tensors to what the user gets: a file, or a summary.
namespace regraft::cli {

/// Refuses, before any work is done, a destination that is one of the files being read or cannot hold `count` arrays.
void check_destination(const std::optional<std::string>& path, size_t count, const std::vector<std::string>& sources);

files::NamedArrays compute(const Graph& graph, const NamedTensors& tensors, const Feeds& feeds);

/// Writes an .npz or .npy file, or prints a line for each array if there is no path.
void deliver(const files::NamedArrays& arrays, const std::optional<std::string>& path);

/// The coordinates of the element at `offset` in row-major order.
Shape position_of(int64_t offset, const Shape& shape);

}  // namespace regraft::cli
