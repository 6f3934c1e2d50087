#pragma once

#include "formats/tflite/model.h"

// Finds the levels that floats stand for. Weights reach the writer as floats, whatever quantised them and however they
// have been rearranged and scaled since. Only those that integers can hold with no loss become integers.
namespace regraft::tflite {

/// Symmetric, with a scale for each index along the axis, or else with one. The coarsest, or nothing.
Quantization find_symmetric_grid(const Array& values, DType dtype, std::optional<int64_t> axis = {});
/// One scale, and a zero point.
Quantization find_shifted_grid(const Array& values, DType dtype);

/// The tensor in the smallest dtype that holds its values, if that is smaller than float32.
std::optional<TensorInfo> find_compact_storage(TensorInfo tensor, const Array& values);

}  // namespace regraft::tflite
