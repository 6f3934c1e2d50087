#pragma once

#include <string_view>

#include "ir/type.h"

// What a raised graph holds beside the operators that are to be written.
namespace regraft::tflite {

/// No operator: the same tensor under another type, which its attributes tell from others.
inline constexpr std::string_view kAliasOp = "alias";
/// An attribute that is the version of the op, if that is above 1.
inline constexpr const char* kVersion = "version";
/// The attributes of QUANTIZE and DEQUANTIZE, which a file keeps with their levels.
inline constexpr const char* kScale = "scale";
inline constexpr const char* kZeroPoint = "zero_point";

/// A list is written as a matrix. A row starts with the shape of its element, in this many columns, and goes on with
/// the element and with zeros. That of a hole is all zeros.
inline constexpr int64_t kShapeColumns = 8;

inline Type matrix_for(const Type& list) {
  const DType least = is_float(list.dtype) ? DType::float32 : DType::int32;
  return {size_of(list.dtype) < 4 ? least : list.dtype, Dims{list.length.value(), Dim::unknown()}};
}

}  // namespace regraft::tflite
