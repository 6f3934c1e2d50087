#pragma once

#include "cli/commands.h"

namespace regraft::cli {

/// Saves `graph` at `path`, if a trial copy, read back, gives the same outputs on `feeds` and on generated inputs for
/// the rest. Returns a line that says what was checked. `options` gains what `arguments` set.
std::string save_checked(const Graph& graph, const ModelArguments& source, const std::string& path,
                         const SaveArguments& arguments, const Feeds& feeds, SaveOptions options = {});

/// Throws what saving `graph` at `path` would, and leaves nothing behind.
void rehearse_saving(const Graph& graph, const std::string& path);

}  // namespace regraft::cli
