#pragma once

#include <optional>
#include <string>

#include "formats/tf/model_file.h"
#include "formats/tf/objects.h"
#include "ir/graph.h"

namespace regraft::tf {

/// Gives each variable its saved value, as state. By default the checkpoint is
/// the one beside the file. A variable that is left without a value is an error only for a run that reads it.
void restore_variables(ModelFile& file, const std::optional<std::string>& checkpoint, ir::Graph& graph);

/// `tf.saved_model.save` restores a variable of Keras 3 into a copy. This gives the value to the node that is used.
void restore_through_copies(ModelFile& file, const Objects& objects, const ir::Graph& graph);

/// Gives each variable that has a value its name, and makes weights of those that the file would train.
void name_variables(const ModelFile& file, const Objects& objects, ir::Graph& graph);

}  // namespace regraft::tf
