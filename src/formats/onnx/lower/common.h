#pragma once

#include "formats/onnx/lower/table.h"
#include "nn/all.h"

// What several families of lowerings need.
namespace regraft::onnx {

/// From `auto_pad`, `pads`, `strides` and `dilations`, with the defaults filled in.
ops::Window window_of(const OnnxNode& n, int spatial_rank);

/// The window and `group`. Checks `kernel_shape` against the weights.
ops::Convolution convolution_of(const OnnxNode& n, Tensor weights);

/// From `kernel_shape`, `ceil_mode` and the window, for the first input.
ops::Pooling pooling_of(const OnnxNode& n);
/// With `count_include_pad`. The channels of `x` come first.
Tensor average_pool_of(const OnnxNode& n, Tensor x);

// The standard ops that onnxruntime's fused ones start with.
Tensor conv_with_bias(const OnnxNode& n);
Tensor gemm(const OnnxNode& n);

/// The attribute `scale` of an attention, where 0 stands for the default.
std::optional<double> attention_scale(const OnnxNode& n);
/// Whether the `update_rule` of a linear attention lets its state decay, and whether it is the delta rule.
std::pair<bool, bool> update_rule_of(const OnnxNode& n);

}  // namespace regraft::onnx
