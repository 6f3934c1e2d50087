#pragma once

#include "formats/format.h"

// A checkpoint by itself. A variable has the key that its own model gave it, or else goes by its name.
namespace regraft::tf {

/// After a variable's key, that of its `Arrangement`. TensorFlow restores a variable just as it is stored.
inline constexpr const char* kArrangementKeySuffix = "/.REGRAFT_ARRANGEMENT";

/// The path is a prefix, one of a checkpoint's files, or a folder with a checkpoint or a SavedModel.
bool sniff_checkpoint(const std::string& path);
NamedArrays read_checkpoint(const std::string& path, const NamedTensors& variables);
void write_checkpoint(const std::string& prefix, const NamedTensors& variables);

}  // namespace regraft::tf
