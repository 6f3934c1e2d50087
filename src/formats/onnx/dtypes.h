#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "regraft/dtype.h"

// The codes of TensorProto.DataType.
namespace regraft::onnx {

/// DType::unknown if regraft has no such type.
DType dtype_of_code(int64_t code);
/// 0 for DType::unknown.
int32_t code_of(DType dtype);

/// The standard's name for a code, such as "FLOAT".
std::string name_of_code(int64_t code);
/// 0 if there is no such name.
int32_t code_named(std::string_view name);

}  // namespace regraft::onnx
