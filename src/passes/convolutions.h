#pragma once

#include "ir/graph.h"

namespace regraft {

/// The Rewrite that moves what stands beside a convolution into it, in all three directions: padding with zeros, a
/// stored scale and shift for each channel, such as an unfolded batch norm has, and a concatenation of channels, which
/// also passes a pooling. It looks through transposes.
/// A transposed convolution of a few frames becomes a matmul.
Tensors absorb_into_convolution(const ir::Node& node);
/// Only the padding before a convolution, which leaves the weights as they are.
Tensors absorb_padding(const ir::Node& node);

}  // namespace regraft
