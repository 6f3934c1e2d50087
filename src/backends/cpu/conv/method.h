#pragma once

#include "backends/cpu/epilogue.h"
#include "ops/convolution.h"
#include "passes/layout.h"
#include "runtime/backend.h"

namespace regraft::cpu {

struct ConvolutionMethod;

enum class Direction : uint8_t { forward, input_grad, weights_grad };

/// One of the three convolution ops, on operands of static shapes.
struct ConvolutionProblem {
  Direction direction;
  /// The logical shapes in the forward convolution, whichever of the three is computed.
  Shape x;
  Shape weights;
  Shape y;
  /// With its padding spelt out.
  ops::Window window;
  int64_t groups;
  DType dtype;
  /// Whether float32 operands may be rounded to that.
  bool allows_bfloat16 = false;

  Layout x_layout = {};
  Layout y_layout = {};
  const ConvolutionMethod* method = nullptr;
  Epilogue epilogue = {};
  /// A long convolution takes its batch in equal parts, and can be interrupted between them. The shapes are of one.
  int64_t rounds = 1;

  bool operator==(const ConvolutionProblem&) const = default;
  Attributes describe() const;
  double flops() const;
};

/// A way to compute convolutions, in the directions that it suits. No operand is empty.
struct ConvolutionMethod {
  std::string_view name;
  bool (*suits)(const ConvolutionProblem&);
  /// The layouts come as the operands have them, and that of a resulting image as its source has it.
  void (*choose_layouts)(ConvolutionProblem&);
  int64_t (*packed_weight_count)(const ConvolutionProblem&);
  Kernel (*make_weight_packer)(const ConvolutionProblem&);
  /// Reads packed weights, and writes a gradient of the weights in their plain form.
  Kernel (*make_convolution)(const ConvolutionProblem&);
  /// Whether it takes more of an Epilogue than the bias.
  bool has_epilogue = false;
  /// Whether that includes an activation, in the forward direction.
  bool has_activation = false;
  bool may_overwrite_epilogue = false;
  /// Whether the plain weights follow the operands of the epilogue.
  bool also_reads_plain_weights = false;
  /// How it packs, if that depends on more than the direction, the groups and the shape of the weights.
  Params (*packed_form)(const ConvolutionProblem&) = nullptr;
};

extern const ConvolutionMethod depthwise_method, pointwise_method, winograd_method, implicit_method, onednn_method;

void put_channels_last(ConvolutionProblem& problem);

}  // namespace regraft::cpu
