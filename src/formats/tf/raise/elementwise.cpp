// Arithmetic, elementary functions, comparisons and casts.
#include <algorithm>
#include <array>

#include "formats/tf/raise/table.h"
#include "passes/patterns.h"

namespace regraft::tf {

using namespace ops;

namespace {

/// An operand of a higher rank cannot be left out, as it may add axes to the result.
bool is_scalar(Tensor x, double number) { return x.rank() == 0 && number_in(x) == number; }

/// Whether `x` varies only along the last axis of `y`, and fills it.
bool is_bias_of(Tensor x, Tensor y) {
  const bool follows_product = std::ranges::any_of(std::array{"Conv2D", "Conv3D", "DepthwiseConv2dNative", "MatMul"},
                                                   [&](const char* op) { return produced_by(y, op) != nullptr; });
  return follows_product && x.rank() >= 1 && x.rank() <= y.rank() && x->type().is_static() &&
         x->type().dim(-1) == y->type().dim(-1) && x->type().element_count() == x->type().dim(-1);
}

/// TensorFlow fuses a BiasAdd into the product before it.
Tensor raise_add(const ir::Node& node) {
  const Tensor y = node.input(0);
  const Tensor bias = node.input(1);
  if (!is_bias_of(bias, y)) return broadcasting(node, "AddV2", node.inputs());
  return standard("BiasAdd", {y, bias.rank() == 1 ? bias : reshape(bias, {-1})}, y->type());
}

Tensor raise_divide(const ir::Node& node) {
  if (!is_float(node.output().dtype())) return broadcasting(node, "TruncateDiv", node.inputs());
  const ir::Node* root = produced_by(node.input(1), "Sqrt");
  if (root && is_scalar(node.input(0), 1)) return broadcasting(node, "Rsqrt", root->inputs());
  return broadcasting(node, "RealDiv", node.inputs());
}

/// TensorFlow has a derivative, and kernels for unsigned integers, only for the remainder that rounds down.
Tensor raise_fmod(const ir::Node& node) {
  const Tensor a = node.input(0);
  const Tensor b = node.input(1);
  if (is_unsigned(a.dtype())) return broadcasting(node, "FloorMod", {a, b});
  if (is_float(a.dtype())) return broadcasting(node, "FloorMod", {a, where((a < 0) ^ (b < 0), -b, b)});
  return a - truncate_divide(a, b) * b;
}

/// TensorFlow refuses a negative power of an integer, which is 0 unless that is 1 or -1.
Tensor raise_power(const ir::Node& node) {
  const Tensor base = node.input(0);
  const Tensor exponent = node.input(1);
  if (is_float(base.dtype())) return broadcasting(node, "Pow", {base, exponent});
  const Tensor raised = broadcasting(node, "Pow", {base, where(exponent < 0, exponent & 1, exponent)});
  return where((exponent < 0) & not_equal(abs(base), 1), 0, raised);
}

Tensor raise_clip(const ir::Node& node) {
  if (is_scalar(node.input(1), 0) && is_scalar(node.input(2), 6)) return broadcasting(node, "Relu6", {node.input(0)});
  return minimum(maximum(node.input(0), node.input(1)), node.input(2));
}

Tensor raise_abs(const ir::Node& node) {
  return is_unsigned(node.output().dtype()) ? node.input(0) : broadcasting(node, "Abs", node.inputs());
}

Tensor raise_sign(const ir::Node& node) {
  return is_unsigned(node.output().dtype()) ? minimum(node.input(0), 1) : broadcasting(node, "Sign", node.inputs());
}

Tensor raise_cast(const ir::Node& node) {
  const Tensor x = node.input(0);
  const Type& type = node.output()->type();
  if (x.dtype() == type.dtype) return x;
  return standard_node(node.graph(), "Cast", {x}, {{"SrcT", x.dtype()}, {"DstT", type.dtype}}, {type})[0];
}

Tensor on_bits(const ir::Node& node, const char* of_booleans, const char* of_integers) {
  return broadcasting(node, node.output().dtype() == DType::boolean ? of_booleans : of_integers, node.inputs());
}

/// TensorFlow clamps a count that is negative or too large, where the core op shifts every bit out.
Tensor raise_shift(const ir::Node& node) {
  const Tensor x = node.input(0);
  const Tensor count = node.input(1);
  const auto bits = static_cast<int64_t>(8 * size_of(x.dtype()));
  const Tensor shifted = broadcasting(node, node.is(left_shift_op) ? "LeftShift" : "RightShift", {x, count});
  const Tensor is_valid = (count >= 0) & (count < bits);
  if (const Array& known = all(is_valid)->known(); known && known.to_integers()[0] != 0) return shifted;
  return where(is_valid, shifted, node.is(left_shift_op) ? Operand(0) : -cast(x < 0, x.dtype()));
}

/// Two rounds of the SplitMix64 finaliser.
Tensor raise_mix(const ir::Node& node) {
  const auto scramble = [](Tensor x) {
    x = (x ^ right_shift(x, 30)) * uint64_t{0xbf58476d1ce4e5b9};
    x = (x ^ right_shift(x, 27)) * uint64_t{0x94d049bb133111eb};
    return x ^ right_shift(x, 31);
  };
  constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;
  const Tensor key = scramble(cast(node.input(0), DType::uint64) + kGolden);
  return cast(scramble(key + cast(node.input(1), DType::uint64) * kGolden), node.output().dtype());
}

constexpr Raising kElementwise[] = {
    {&add_op, raise_add},
    {&subtract_op, "Sub"},
    {&multiply_op, "Mul"},
    {&divide_op, raise_divide},
    {&fmod_op, raise_fmod},
    {&power_op, raise_power, Kernels::with_sign},
    {&maximum_op, "Maximum"},
    {&minimum_op, "Minimum"},
    {&clip_op, raise_clip},
    {&negative_op, "Neg", Kernels::with_sign},
    {&abs_op, raise_abs},
    {&sign_op, raise_sign},
    {&floor_op, "Floor"},
    {&ceil_op, "Ceil"},
    {&round_op, "Round"},
    {&relu_op, "Relu"},

    {&sqrt_op, "Sqrt"},
    {&exp_op, "Exp"},
    {&expm1_op, "Expm1"},
    {&log_op, "Log"},
    {&log1p_op, "Log1p"},
    {&sigmoid_op, "Sigmoid"},
    {&erf_op, "Erf"},
    {&erfc_op, "Erfc"},
    {&sin_op, "Sin"},
    {&cos_op, "Cos"},
    {&tan_op, "Tan"},
    {&arcsin_op, "Asin"},
    {&arccos_op, "Acos"},
    {&arctan_op, "Atan"},
    {&arctan2_op, "Atan2"},
    {&sinh_op, "Sinh"},
    {&cosh_op, "Cosh"},
    {&tanh_op, "Tanh"},
    {&arcsinh_op, "Asinh"},
    {&arccosh_op, "Acosh"},
    {&arctanh_op, "Atanh"},

    {&equal_op, "Equal"},
    {&less_op, "Less", Kernels::numbers},
    {&less_equal_op, "LessEqual", Kernels::numbers},
    {&where_op, "SelectV2"},
    {&cast_op, raise_cast},
    {&and_op, +[](const ir::Node& node) { return on_bits(node, "LogicalAnd", "BitwiseAnd"); }},
    {&or_op, +[](const ir::Node& node) { return on_bits(node, "LogicalOr", "BitwiseOr"); }},
    {&xor_op, +[](const ir::Node& node) { return on_bits(node, "NotEqual", "BitwiseXor"); }},
    {&invert_op, +[](const ir::Node& node) { return on_bits(node, "LogicalNot", "Invert"); }},
    {&left_shift_op, raise_shift, Kernels::numbers},
    {&right_shift_op, raise_shift, Kernels::numbers},
    {&mix_op, raise_mix},
};

}  // namespace

Tensor broadcasting(const ir::Node& node, std::string op, Tensors inputs) {
  // TensorFlow's kernels tell at most five runs of axes apart.
  if (node.output().rank() > 5 && inputs.size() > 1) {
    Tensor shape = to_vector(node.graph(), Shape(node.output().rank(), 1));
    for (const Tensor input : inputs) {
      const Tensor sizes =
          to_vector(node.graph(), {Array(Shape(node.output().rank() - input.rank(), 1)), shape_of(input)});
      shape = where(equal(sizes, 1), shape, sizes);
    }
    for (Tensor& input : inputs) {
      if (input.rank() > 0 && input->type().dims() != node.output()->type().dims()) input = broadcast_to(input, shape);
    }
  }
  Attributes attrs;
  if (!op.starts_with("Logical")) attrs.emplace("T", inputs.back().dtype());
  return standard_node(node.graph(), std::move(op), inputs, std::move(attrs), {node.output()->type()})[0];
}

Raisings elementwise_raisings() { return kElementwise; }

}  // namespace regraft::tf
