#pragma once

#include <string>
#include <vector>

#include "formats/onnx/record.h"

// The names of the values in each row of an input, which a file keeps in that input's metadata.
namespace regraft::onnx {

/// Those that were set, or else those in the input's file, if any.
std::vector<std::string> column_names(Tensor input);
/// For an input of any format that is to be saved as ONNX.
void set_column_names(Tensor input, std::vector<std::string> names);

void write_column_names(Tensor input, proto::ValueInfoProto& info);

}  // namespace regraft::onnx
