#pragma once

#include "formats/format.h"

// Keras matches weights by their places in a model. One that has none there goes by its name.
namespace regraft::keras {

/// From a .weights.h5 file, a .h5 file with or without a model, or a .keras archive.
NamedArrays read_weights_file(const std::string& path, const NamedTensors& variables);

/// In the layout of Keras 2's .h5 files, unless the path ends in .weights.h5.
void write_weights_file(const std::string& path, const NamedTensors& variables);

}  // namespace regraft::keras
