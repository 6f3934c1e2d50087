#include "api/columns.h"

#include "formats/onnx/columns.h"

namespace regraft {

std::vector<std::string> column_names(Tensor input) { return onnx::column_names(input); }

void keep_column_names(Tensor input, const std::vector<std::string>& names, const std::string& path) {
  if (path.ends_with(".onnx")) onnx::set_column_names(input, names);
}

}  // namespace regraft
