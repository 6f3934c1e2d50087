#pragma once

#include <functional>

#include "formats/lowering.h"
#include "formats/tflite/record.h"

namespace regraft::tflite {

/// A node has all the options of its op, since the reader fills in the defaults.
class TfliteNode : public NodeView {
 public:
  using NodeView::NodeView;

  /// Throws if the input is omitted.
  Tensor input(size_t position) const;
  /// Null if it is.
  Tensor optional_input(size_t position) const { return position < inputs_.size() ? inputs_[position] : Tensor(); }
  /// At least one, and none omitted.
  const Tensors& inputs() const;
  /// Of the first output.
  DType dtype() const;

  int64_t integer(std::string_view name) const { return attr<int64_t>(name); }
  double number(std::string_view name) const { return attr<double>(name); }
  bool flag(std::string_view name) const { return attr<bool>(name); }
};

/// All that regraft knows about some ops. Their fused activation, and the cast to the dtypes that the file gives their
/// outputs, are left to the dialect.
struct Lowering {
  /// With spaces between. Those of built-in ops are in capitals.
  std::string_view names;
  LowerFunction<TfliteNode> lower;
  /// The inputs that a gradient can flow to, provided that they are floats.
  Operands differentiable = Operands::all();
  /// The inputs where a stored tensor is a trained weight.
  Operands parameters = Operands::none();
  /// The sizes that must agree, if the op does not broadcast; see formats/operand_shapes.h.
  std::string_view shapes = {};
  /// The op applies its activation itself.
  bool is_recurrent = false;
};

using Lowerings = std::span<const Lowering>;

template <Tensor (*Function)(Tensor)>
Tensor unary(const TfliteNode& n) {
  return Function(n.input(0));
}

template <auto Function>
Tensor binary(const TfliteNode& n) {
  return Function(n.input(0), n.input(1));
}

/// Null for an op that regraft cannot run.
const Lowering* find_lowering(const ir::Node& node);

/// The runtime honours a tanh only in a recurrent op.
std::function<Tensor(Tensor)> fused_activation(const TfliteNode& n, bool is_recurrent);

/// The weights are [outputs, inputs], and the bias may be null.
Tensor affine(Tensor x, Tensor weights, Tensor bias);

/// For a CONCATENATION that sets one item of a list. Null for any other.
Tensor set_list_item(const TfliteNode& n);

/// Whether an input of a WHILE is the same in every iteration.
bool is_loop_invariant(const ir::Node& loop, size_t input);

// The families, each in the file of its name. table.cpp joins them.

Lowerings array_lowerings();
Lowerings layer_lowerings();
Lowerings math_lowerings();
Lowerings recurrent_lowerings();

}  // namespace regraft::tflite
