#pragma once

#include "core/convolution.h"
#include "runtime/backend.h"
#include "transform/layout.h"

namespace regraft::cpu {

/// One of the three convolution ops, on operands of static shapes.
struct ConvolutionProblem {
  enum class Direction : uint8_t { forward, input_grad, weights_grad };

  Direction direction;
  /// The logical shapes in the forward convolution, whichever of the three is computed.
  Shape x;
  Shape weights;
  Shape y;
  /// With its padding spelt out.
  ops::Window window;
  int64_t groups;

  Layout x_layout;
  Layout y_layout;
  /// Whether a third operand is added to each channel of a forward result.
  bool has_bias = false;

  bool operator==(const ConvolutionProblem&) const = default;
  Attributes describe() const;
};

/// A convolution in the layouts of its ConvolutionProblem. Weights that it reads have been through `pack_weights_op`,
/// which is a node of its own so that it runs only when they change.
extern const OpDef tuned_conv_op, pack_weights_op;

/// The LayoutRule that turns float32 convolutions of static shapes into tuned ones.
bool place_convolution(const ir::Node& node, Layouts& layouts);

/// The Rewrite that moves the addition of a bias into the tuned convolution before it.
Tensors fuse_bias(const ir::Node& node);

}  // namespace regraft::cpu
