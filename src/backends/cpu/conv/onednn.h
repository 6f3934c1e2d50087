#pragma once

#include "backends/cpu/conv/method.h"
#include "backends/cpu/matmul/blocked.h"

// All that regraft asks of oneDNN, in versions 2.6 and 3. Everything is float32, and no operand is empty.
namespace regraft::cpu::onednn {

/// c = start + a b, as for a PanelMatmul.
void multiply(const MatmulShape& shape, const float* a, const float* b, Matrix start, float* c);

/// Whether it has generated code for the problem, in the layout that it likes best.
bool has_direct_kernel(ConvolutionProblem problem);
/// Whether that is also better than ours for channels last.
bool is_fast_at(ConvolutionProblem problem);

/// Takes and gives plain tensors, and converts them on every call.
Kernel make_untuned_convolution(const ConvolutionProblem& problem);

}  // namespace regraft::cpu::onednn
