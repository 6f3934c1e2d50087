#pragma once

#include "formats/tf/lower/node.h"

namespace regraft::tf {

/// All that regraft knows about some TensorFlow ops.
struct Lowering {
  /// With spaces between.
  std::string_view names;
  LowerFunction<TfNode> build;
  /// The inputs that a gradient can flow to, provided that they are floats.
  Operands differentiable = Operands::all();
  /// The names of the output arguments, such as "values indices" or "" for none, unless the op gives a single tensor.
  /// "output*N" is a list, whose length is the attribute `N` if that is an integer, or else the length of `N`.
  std::optional<std::string_view> outputs = {};
  /// The sizes that must agree, if the op does not broadcast; see formats/operand_shapes.h.
  std::string_view shapes = {};
  /// How many of the first inputs are variables, arrays or stacks that the op changes. `build` is given their contents,
  /// and returns the new ones after the op's own outputs.
  size_t updates = 0;

  Tensors lower(const TfNode& n) const {
    n.check_inputs(shapes);
    return build(n);
  }
  /// How many tensors a node with these attributes gives.
  size_t output_count(const Attributes& attrs) const;
  /// Which of them a function means by `node:argument:index`, or nothing if there is no such output.
  std::optional<size_t> output_position(const Attributes& attrs, std::string_view argument, size_t index) const;
};

using Lowerings = std::span<const Lowering>;

/// Null for an op that regraft cannot run.
const Lowering* find_lowering(std::string_view op);

// The families, a file for each. table.cpp joins them.

Lowerings activation_lowerings();
Lowerings convolution_lowerings();
Lowerings detection_lowerings();
Lowerings elementwise_lowerings();
Lowerings fourier_lowerings();
Lowerings indexing_lowerings();
Lowerings matrix_lowerings();
Lowerings normalization_lowerings();
Lowerings padding_lowerings();
Lowerings pooling_lowerings();
Lowerings quantization_lowerings();
Lowerings ragged_lowerings();
Lowerings random_lowerings();
Lowerings recurrent_lowerings();
Lowerings reduction_lowerings();
Lowerings image_lowerings();
Lowerings segment_lowerings();
Lowerings shape_lowerings();
Lowerings slicing_lowerings();
Lowerings sorting_lowerings();
Lowerings sparse_lowerings();
Lowerings special_lowerings();
Lowerings variant_lowerings();

// What a graph is built around: leaves, control flow and state.

Lowerings array_lowerings();
Lowerings control_flow_lowerings();
Lowerings leaf_lowerings();
Lowerings list_lowerings();
Lowerings optimizer_lowerings();
Lowerings table_lowerings();
Lowerings variable_lowerings();

}  // namespace regraft::tf
