#pragma once

#include "formats/onnx/raise/node.h"

namespace regraft::onnx {

// What works in every opset, with the kernels of onnxruntime. That runs float16 wherever it runs float32.

inline constexpr Dtypes kFloats{DType::float16, DType::float32, DType::float64};
inline constexpr Dtypes kNumbers = kFloats | Dtypes{DType::int32, DType::int64};
inline constexpr Dtypes kSignless = kFloats | Dtypes::signless();
inline constexpr Dtypes kWide = kNumbers | Dtypes{DType::uint32, DType::uint64};
inline constexpr Dtypes kPlain = kWide | Dtypes{DType::boolean, DType::int8, DType::int16, DType::uint8, DType::uint16};

// The families, each in the file of its name. The first look at their neighbours, as a convolution does that takes in
// its bias, and so are raised while those are still core ops.

Raisings convolution_raisings();
Raisings layer_raisings();
Raisings pooling_raisings();
Raisings recurrent_raisings();
Raisings resampling_raisings();
Raisings slicing_raisings();

Raisings effect_raisings();
Raisings elementwise_raisings();
Raisings fft_raisings();
Raisings indexing_raisings();
Raisings list_raisings();
Raisings math_raisings();
Raisings quantization_raisings();
Raisings reduction_raisings();
Raisings shape_raisings();

/// The first opset with bitwise operations on integers.
inline constexpr int kBitwiseSince = 18;

/// A rewrite that hashes with arithmetic alone. Its numbers are as random, but are not regraft's own.
Tensors mix_by_arithmetic(const ir::Node& node);

/// One ONNX op for several core ops, keyed by the last of them. An op may have several rows, and any may decline.
Raisings fusions();

}  // namespace regraft::onnx
