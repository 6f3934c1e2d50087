#pragma once

#include "cpu/blocked_product.h"
#include "cpu/convolution.h"

// All that regraft asks of oneDNN, in versions 2.6 and 3. Everything is float32, and no operand is empty.
namespace regraft::cpu::onednn {

/// c = start + a b, as for a PanelProduct.
void multiply(const ProductShape& shape, const float* a, const float* b, Matrix start, float* c);

/// Sets the layouts that this processor convolves fastest in, among those that need no padding.
void choose_layouts(ConvolutionProblem& problem);

int64_t packed_weight_count(const ConvolutionProblem& problem);
Kernel make_weight_packer(const ConvolutionProblem& problem);
/// Reads packed weights, and writes a gradient of the weights in their plain form.
Kernel make_convolution(const ConvolutionProblem& problem);
/// Takes and gives plain tensors, and converts them on every call.
Kernel make_untuned_convolution(const ConvolutionProblem& problem);

}  // namespace regraft::cpu::onednn
