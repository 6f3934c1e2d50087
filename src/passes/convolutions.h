#pragma once

#include "ir/graph.h"

namespace regraft {

/// The Rewrite that moves what stands beside a convolution into it, in all three directions: padding with zeros, and a
/// stored scale for each channel, such as an unfolded batch norm has. It looks through transposes.
Tensors absorb_into_convolution(const ir::Node& node);

}  // namespace regraft
