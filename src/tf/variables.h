#pragma once

#include <optional>
#include <string>

#include "graph/graph.h"
#include "tf/model_file.h"

namespace regraft::tf {

/// Gives each variable its saved value, its name, and its role as a weight or as state. By default the checkpoint is
/// the one beside the file. A variable that is left without a value is an error only for a run that reads it.
void restore_variables(ModelFile& file, const std::optional<std::string>& checkpoint, ir::Graph& graph);

}  // namespace regraft::tf
