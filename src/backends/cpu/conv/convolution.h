#pragma once

#include "backends/cpu/conv/method.h"

namespace regraft::cpu {

/// A convolution in the layouts of its ConvolutionProblem. Weights that it reads have been through `pack_weights_op`,
/// which is a node of its own so that it runs only when they change.
extern const OpDef tuned_conv_op, pack_weights_op;

/// The LayoutRule that turns float32 convolutions of static shapes into tuned ones.
bool place_convolution(const ir::Node& node, Layouts& layouts);

/// The Rewrite that moves an op into the epilogue of the tuned convolution before it.
Tensors fuse_epilogue(const ir::Node& node);

}  // namespace regraft::cpu
