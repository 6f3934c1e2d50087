#pragma once

#include <string>
#include <vector>

#include "regraft/tensor.h"

// The names of the columns that an input was trained on. Only ONNX has a place for them.
namespace regraft {

/// None if its file has none.
std::vector<std::string> column_names(Tensor input);

/// Has the file keep them, if the graph is saved at `path` next and that format can.
void keep_column_names(Tensor input, const std::vector<std::string>& names, const std::string& path);

}  // namespace regraft
