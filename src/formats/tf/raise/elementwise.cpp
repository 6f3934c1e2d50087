// Arithmetic, elementary functions, comparisons and casts.
#include <algorithm>
#include <array>

#include "formats/tf/raise/table.h"
#include "passes/patterns.h"

namespace regraft::tf {

using namespace ops;

namespace {

/// An operand of a higher rank cannot be left out, as it may add axes to the result.
bool is_scalar(Tensor x, double number) { return x.has_rank() && x.rank() == 0 && number_in(x) == number; }

/// Whether `x` varies only along the last axis of `y`, and fills it.
bool is_bias_of(Tensor x, Tensor y) {
  const bool follows_product =
      std::ranges::any_of(std::array{"Conv2D", "Conv3D", "Conv2DBackpropInput", "DepthwiseConv2dNative", "MatMul"},
                          [&](const char* op) { return raised_as(y, op) != nullptr; });
  return follows_product && x.has_rank() && x.rank() >= 1 && x.rank() <= y.rank() && x->type().is_static() &&
         x->type().dim(-1) == y->type().dim(-1) && x->type().element_count() == x->type().dim(-1);
}

/// TensorFlow fuses a BiasAdd into the product before it.
Tensor raise_add(const CoreNode& n) {
  const Tensor y = n.input(0);
  const Tensor bias = n.input(1);
  if (!is_bias_of(bias, y)) return n.as("AddV2", n.inputs());
  return standard("BiasAdd", {y, bias.rank() == 1 ? bias : reshape(bias, {-1})}, y->type());
}

Tensor raise_divide(const CoreNode& n) {
  if (!is_float(n.type().dtype)) return n.as("TruncateDiv", n.inputs());
  const ir::Node* root = raised_as(n.input(1), "Sqrt");
  if (root && is_scalar(n.input(0), 1)) return n.as("Rsqrt", root->inputs());
  return n.as("RealDiv", n.inputs());
}

/// TensorFlow has a derivative, and kernels for unsigned integers, only for the remainder that rounds down.
Tensor raise_fmod(const CoreNode& n) {
  const Tensor a = n.input(0);
  const Tensor b = n.input(1);
  if (is_unsigned(a.dtype())) return n.as("FloorMod", {a, b});
  if (is_float(a.dtype())) return n.as("FloorMod", {a, where((a < 0) ^ (b < 0), -b, b)});
  return a - truncate_divide(a, b) * b;
}

/// TensorFlow refuses a negative power of an integer, which is 0 unless that is 1 or -1.
Tensor raise_power(const CoreNode& n) {
  const Tensor base = n.input(0);
  const Tensor exponent = n.input(1);
  if (is_float(base.dtype())) return n.as("Pow", {base, exponent});
  const Tensor raised = n.as("Pow", {base, where(exponent < 0, exponent & 1, exponent)});
  return where((exponent < 0) & not_equal(abs(base), 1), 0, raised);
}

Tensor raise_clip(const CoreNode& n) {
  if (is_scalar(n.input(1), 0) && is_scalar(n.input(2), 6)) return n.as("Relu6", {n.input(0)});
  return minimum(maximum(n.input(0), n.input(1)), n.input(2));
}

/// TensorFlow fuses a leaky ReLU that is spelt as a maximum. At 0 the first operand gets the gradient, so that must be
/// the one that the condition does not pick.
Tensor raise_where(const CoreNode& n) {
  const ir::Node* test = raised_as(n.input(0), "Less");
  for (int side = 0; test && side < 2; ++side) {
    const Tensor x = n.input(1 + side);
    const ir::Node* scaled = raised_as(n.input(2 - side), "Mul");
    if (!scaled || !is_scalar(test->input(side), 0) || test->input(1 - side) != x) continue;
    const Tensor slope = scaled->input(scaled->input(0) == x ? 1 : 0);
    if (std::ranges::count(scaled->inputs(), x) == 1 && slope.has_rank() && slope.rank() == 0 && number_in(slope) > 0 &&
        number_in(slope) < 1)
      return n.as("Maximum", {n.input(2), n.input(1)});
  }
  return n.as("SelectV2", n.inputs());
}

Tensor raise_abs(const CoreNode& n) { return is_unsigned(n.type().dtype) ? n.input(0) : n.as("Abs", n.inputs()); }

Tensor raise_sign(const CoreNode& n) {
  return is_unsigned(n.type().dtype) ? minimum(n.input(0), 1) : n.as("Sign", n.inputs());
}

Tensor raise_cast(const CoreNode& n) {
  const Tensor x = n.input(0);
  const Type& type = n.type();
  if (x.dtype() == type.dtype) return x;
  return standard_node(n.graph(), "Cast", {x}, {{"SrcT", x.dtype()}, {"DstT", type.dtype}}, {type})[0];
}

Tensor on_bits(const CoreNode& n, const char* of_booleans, const char* of_integers) {
  return n.as(n.type().dtype == DType::boolean ? of_booleans : of_integers, n.inputs());
}

/// TensorFlow clamps a count that is negative or too large, where the core op shifts every bit out.
Tensor raise_shift(const CoreNode& n) {
  const Tensor x = n.input(0);
  const Tensor count = n.input(1);
  const auto bits = static_cast<int64_t>(8 * size_of(x.dtype()));
  const Tensor shifted = n.as(n.node().is(left_shift_op) ? "LeftShift" : "RightShift", {x, count});
  const Tensor is_valid = (count >= 0) & (count < bits);
  if (const Array& known = all(is_valid)->known(); known && known.to_integers()[0] != 0) return shifted;
  return where(is_valid, shifted, n.node().is(left_shift_op) ? Operand(0) : -cast(x < 0, x.dtype()));
}

constexpr Raising kElementwiseRaisings[] = {
    {&add_op, raise_add},
    {&subtract_op, "Sub"},
    {&multiply_op, "Mul"},
    {&divide_op, raise_divide},
    {&fmod_op, raise_fmod},
    {&power_op, raise_power, kSigned},
    {&maximum_op, "Maximum"},
    {&minimum_op, "Minimum"},
    {&clip_op, raise_clip},
    {&negative_op, "Neg", kSigned},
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
    {&less_op, "Less", kNumbers},
    {&less_equal_op, "LessEqual", kNumbers},
    {&where_op, raise_where},
    {&cast_op, raise_cast},
    {&and_op, [](const CoreNode& n) { return on_bits(n, "LogicalAnd", "BitwiseAnd"); }},
    {&or_op, [](const CoreNode& n) { return on_bits(n, "LogicalOr", "BitwiseOr"); }},
    {&xor_op, [](const CoreNode& n) { return on_bits(n, "NotEqual", "BitwiseXor"); }},
    {&invert_op, [](const CoreNode& n) { return on_bits(n, "LogicalNot", "Invert"); }},
    {&left_shift_op, raise_shift, kNumbers},
    {&right_shift_op, raise_shift, kNumbers},
    {&mix_op, raise_mix},
};

}  // namespace

Tensor broadcasting(const CoreNode& n, std::string_view op, Tensors inputs) {
  // TensorFlow's kernels tell at most five runs of axes apart.
  if (n.type().shape && n.type().rank() > 5 && inputs.size() > 1) {
    Tensor shape = to_vector(n.graph(), Shape(n.type().rank(), 1));
    for (const Tensor input : inputs) {
      const Tensor sizes = to_vector(n.graph(), {Array(Shape(n.type().rank() - input.rank(), 1)), shape_of(input)});
      shape = where(equal(sizes, 1), shape, sizes);
    }
    for (Tensor& input : inputs) {
      if (input.rank() > 0 && input->type().dims() != n.type().dims()) input = broadcast_to(input, shape);
    }
  }
  Attributes attrs;
  if (!op.starts_with("Logical")) attrs.emplace("T", inputs.back().dtype());
  return standard_node(n.graph(), op, inputs, std::move(attrs), {n.type()})[0];
}

Raisings elementwise_raisings() { return kElementwiseRaisings; }

}  // namespace regraft::tf
