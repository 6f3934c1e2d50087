#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "regraft/graph.h"

#pragma GCC visibility push(default)

// The weights files of TensorFlow and Keras, which know a variable by its place in the model that it was loaded from.
// Graph::load_weights and Graph::save_weights call these.
namespace regraft {

using NamedArrays = std::vector<std::pair<std::string, Array>>;

/// The arrays of such a file, or nothing if the path leads to none. Each has the name of the graph's variable that it
/// is for, or else its own. An optimizer's are left out, unless they are for one.
std::optional<NamedArrays> read_framework_weights(const Graph& graph, const std::string& path);

/// Writes the graph's variables: for Keras if the path ends in .h5, and as a checkpoint if it ends in .ckpt or has no
/// extension. Returns false, and writes nothing, for any other path.
bool write_framework_weights(const Graph& graph, const std::string& path);

}  // namespace regraft

#pragma GCC visibility pop
