#pragma once

#include "formats/onnx/lower/node.h"

namespace regraft::onnx {

/// All that regraft knows about one form of some ops.
struct Lowering {
  /// Of the ops, with spaces between. Outside the standard domain, `domain.Op`.
  std::string_view names;
  /// The row holds from this opset until that of the op's next row.
  int since;
  LowerFunction<OnnxNode> build;
  /// The inputs that a gradient can flow to, provided that they are floats.
  Operands differentiable = Operands::all();
  /// The inputs where a stored tensor is a trained weight.
  Operands parameters = Operands::none();
  /// The sizes that must agree, if the op does not broadcast; see formats/operand_shapes.h.
  std::string_view shapes = {};

  Tensors lower(const OnnxNode& n) const {
    n.check_inputs(shapes);
    return build(n);
  }
};

using Lowerings = std::span<const Lowering>;

template <Tensor (*Function)(Tensor)>
Tensor unary(const OnnxNode& n) {
  return Function(n.input(0));
}

/// Null for a call, and for an op that regraft cannot run.
const Lowering* find_lowering(const ir::Node& node);

// The families, each in the file of its name. table.cpp joins them.

Lowerings activation_lowerings();
Lowerings attention_lowerings();
Lowerings classical_lowerings();
Lowerings control_flow_lowerings();
Lowerings convolution_lowerings();
Lowerings detection_lowerings();
Lowerings elementwise_lowerings();
Lowerings feature_lowerings();
Lowerings fused_lowerings();
Lowerings generative_lowerings();
Lowerings generator_lowerings();
Lowerings indexing_lowerings();
Lowerings linear_algebra_lowerings();
Lowerings loss_lowerings();
Lowerings normalization_lowerings();
Lowerings optimizer_lowerings();
Lowerings quantization_lowerings();
Lowerings recurrent_lowerings();
Lowerings reduction_lowerings();
Lowerings resampling_lowerings();
Lowerings sequence_lowerings();
Lowerings shape_lowerings();
Lowerings signal_lowerings();
Lowerings tree_lowerings();

}  // namespace regraft::onnx
