#pragma once

#include "formats/onnx/lower/node.h"
#include "ops/convolution.h"

// The attributes of ops that slide a kernel over an image.
namespace regraft::onnx {

/// From `auto_pad`, `pads`, `strides` and `dilations`, with the defaults filled in.
ops::Window window_of(const OnnxNode& n, int spatial_rank);

/// The window and `group`. Checks `kernel_shape` against the weights.
ops::Convolution convolution_of(const OnnxNode& n, Tensor weights);

}  // namespace regraft::onnx
