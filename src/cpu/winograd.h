#pragma once

#include "cpu/convolution.h"

// 3x3 convolutions by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.
namespace regraft::cpu::winograd {

/// Whether the problem has that form, and is large enough to pay for the transforms.
bool suits(const ConvolutionProblem& problem);
void choose_layouts(ConvolutionProblem& problem);

int64_t packed_weight_count(const ConvolutionProblem& problem);
Kernel make_weight_packer(const ConvolutionProblem& problem);
Kernel make_convolution(const ConvolutionProblem& problem);

}  // namespace regraft::cpu::winograd
