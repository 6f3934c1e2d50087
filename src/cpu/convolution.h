#pragma once

#include "core/convolution.h"
#include "runtime/backend.h"
#include "transform/layout.h"

namespace regraft::cpu {

/// What a tuned convolution does to its result before storing it, in this order. All but `relu` bring an operand.
struct Epilogue {
  /// One number for each channel.
  bool bias = false;
  bool addend = false;
  bool relu = false;
  /// Zeroes the result where the operand is not positive, as the derivative of a ReLU does.
  bool gate = false;

  bool operator==(const Epilogue&) const = default;
};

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
  /// Otherwise oneDNN computes it, with no epilogue but a bias: its ReLU would turn NaN into 0.
  bool is_winograd = false;
  Epilogue epilogue = {};

  bool operator==(const ConvolutionProblem&) const = default;
  Attributes describe() const;
  double flops() const;
};

/// A convolution in the layouts of its ConvolutionProblem. Weights that it reads have been through `pack_weights_op`,
/// which is a node of its own so that it runs only when they change.
extern const OpDef tuned_conv_op, pack_weights_op;

/// The LayoutRule that turns float32 convolutions of static shapes into tuned ones.
bool place_convolution(const ir::Node& node, Layouts& layouts);

/// The Rewrite that moves an op into the epilogue of the tuned convolution before it.
Tensors fuse_epilogue(const ir::Node& node);

}  // namespace regraft::cpu
