#pragma once

#include "cpu/convolution.h"

namespace regraft::cpu {

/// c[m, n] = a[m, k] b[k, n], where an operand may be stored transposed.
struct Product {
  int64_t m;
  int64_t n;
  int64_t k;
  bool transpose_a;
  bool transpose_b;
};

// All that regraft asks of oneDNN, in versions 2.6 and 3. Everything is float32, and no operand is empty.
namespace onednn {

void multiply(const Product& product, const float* a, const float* b, float* c);

/// Sets the layouts that this processor convolves fastest in, among those that need no padding.
void choose_layouts(ConvolutionProblem& problem);

int64_t packed_weight_count(const ConvolutionProblem& problem);
Kernel make_weight_packer(const ConvolutionProblem& problem);
/// Reads packed weights, and writes a gradient of the weights in their plain form.
Kernel make_convolution(const ConvolutionProblem& problem);
/// Takes and gives plain tensors, and converts them on every call.
Kernel make_untuned_convolution(const ConvolutionProblem& problem);

}  // namespace onednn
}  // namespace regraft::cpu
