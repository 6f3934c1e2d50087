#pragma once

#include "array/narrow_dtypes.h"
#include "formats/tflite/model.h"

// From the bytes of a stored tensor to the numbers that they stand for, and back.
namespace regraft::tflite {

/// float32 for a quantised tensor and for a 16-bit float, so that small steps of training are not rounded away.
DType value_dtype(const TensorInfo& tensor);

/// Whether two stored tensors differ in nothing but their names.
inline bool hold_the_same(const TensorInfo& a, const TensorInfo& b) {
  return a.buffer == b.buffer && a.dtype == b.dtype && a.shape == b.shape && a.quantization == b.quantization &&
         a.sparsity == b.sparsity;
}

/// Dense, and in `value_dtype`.
Array decode_value(const TensorInfo& tensor, std::string_view bytes);

/// Where a sparse tensor has its elements, as booleans.
Array sparsity_mask(const TensorInfo& tensor);

/// The range of the values that share each scale, and of zero.
std::vector<FiniteRange> spans_of_channels(const TensorInfo& tensor, const Array& value);

/// The tensor's quantisation, widened for those channels of `value` that it does not reach.
Quantization fitted_quantization(const TensorInfo& tensor, const Array& value);

/// Whether symmetric levels leave out the lowest, as the format advises for weights.
enum class Range : bool { narrow, whole };

/// Rounds. Levels saturate.
std::string encode_value(const TensorInfo& tensor, const Array& value, Range range = Range::narrow);

}  // namespace regraft::tflite
