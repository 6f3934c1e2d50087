#pragma once

#include "cli/commands.h"

namespace regraft::cli {

/// Saves `graph` at `path`, if a trial copy, read back, gives the same outputs on `feeds` and on generated inputs for
/// the rest. Returns a line that says what was checked. `options` gains what `arguments` set.
std::string save_checked(const Graph& graph, const ModelArguments& source, const std::string& path,
                         const SaveArguments& arguments, const Feeds& feeds, SaveOptions options = {});

}  // namespace regraft::cli
