#include <algorithm>
#include <cfloat>
#include <limits>
#include <numbers>

#include "ops/activation.h"
#include "ops/chain_rule.h"
#include "ops/elementwise.h"
#include "ops/reduction.h"
#include "ops/shape.h"
#include "ops/surrogate.h"

namespace regraft::ops {
namespace {

using T = Tensor;

/// A function of one float, where `Chain(gradient, rule(x, y))` is the gradient at an x whose value is y.
template <auto Chain, class Rule>
constexpr OpDef unary_op(std::string_view name) {
  return {
      .name = name,
      .kind = OpKind::elementwise,
      .infer = float_elementwise,
      .vjp = [](const VjpArgs& op) -> Tensors { return {Chain(op.grad(), Rule{}(op.input(0), op.output()))}; },
  };
}

template <class Rule>
constexpr OpDef with_slope(std::string_view name, Rule /*rule*/) {
  return unary_op<scale_gradient, Rule>(name);
}

template <class Rule>
constexpr OpDef with_inverse_slope(std::string_view name, Rule /*rule*/) {
  return unary_op<divide_gradient, Rule>(name);
}

Tensor erf_derivative(Tensor x) { return 2 * std::numbers::inv_sqrtpi * exp(-square(x)); }

Tensor apply(const OpDef& op, Tensor x) { return emit(op, {to_float(x)}); }

/// `x`, or NaN if it is infinite. The logarithm of what has overflowed is not flat, as 1 / x would make it seem.
Tensor unless_overflowed(Tensor x) { return x + x * 0; }

bool is_positive(Tensor x) {
  return x->known() && std::ranges::all_of(x->known().to_doubles(), [](double value) { return value > 0; });
}

/// With positive weights, so that it is zero only at its minimum, where every term is.
bool is_sum_of_squares(Tensor x) {
  const ir::Node& node = x->producer();
  const bool multiplies = node.is(multiply_op);
  if (multiplies && node.input(0) == node.input(1)) return true;
  if (node.is(power_op)) return node.input(1)->known() && node.input(1)->known().to_doubles() == std::vector{2.0};
  if (multiplies && is_positive(node.input(0))) return is_sum_of_squares(node.input(1));
  const bool scales = (multiplies || node.is(divide_op)) && is_positive(node.input(1));
  const bool passes_on =
      node.is(sum_op) || node.is(mean_op) || node.is(cast_op) || node.is(identity_op) || node.def->kind == OpKind::view;
  return (scales || passes_on) && is_sum_of_squares(node.input(0));
}

/// Whether an operand of a binary op is a 1 that leaves the other's shape as it is.
bool is_one(const ir::Node& node, int operand) {
  const Array& value = node.input(operand)->known();
  return value && value.size() == 1 && value.rank() <= node.input(1 - operand).rank() && value.to_doubles()[0] == 1;
}

/// Exporters spell log-sigmoid, cross-entropy and logaddexp out, in steps that overflow or underflow where the result
/// is an ordinary number. Null if `x` is none of those.
Tensor stable_logarithm(Tensor x) {
  const ir::Node& node = x->producer();
  if (node.is(sigmoid_op)) return -softplus(-node.input(0));
  if (node.is(softmax_op)) return log_softmax(node.input(0), node.params.as<OnAxis>().axis);
  if (node.is(subtract_op) && is_one(node, 0) && node.input(1)->produced_by(sigmoid_op))
    return -softplus(node.input(1)->producer().input(0));
  if (!node.is(add_op)) return {};
  const ir::Node* first = node.input(0)->produced_by(exp_op);
  const ir::Node* second = node.input(1)->produced_by(exp_op);
  if (first && is_one(node, 1)) return softplus(first->input(0));
  if (second && is_one(node, 0)) return softplus(second->input(0));
  if (!first || !second) return {};
  const Tensor larger = stop_gradient(maximum(first->input(0), second->input(0)));
  const Tensor shift = where(isfinite(larger), larger, 0);
  return shift + apply(log_op, exp(first->input(0) - shift) + exp(second->input(0) - shift));
}

/// The quotient can miss a whole number by its rounding, and then a floor of it is off by one.
Tensor log_in_base(Tensor x, double log_of_base) {
  const Tensor quotient = log(x) / log_of_base;
  if (!is_float(quotient.dtype())) return quotient;
  const Tensor whole = round(quotient);
  const double rounding = quotient.dtype() == DType::float64 ? DBL_EPSILON : FLT_EPSILON;
  return differentiate_as(where(abs(quotient - whole) <= 2 * rounding * abs(whole), whole, quotient), quotient);
}

}  // namespace

constinit const OpDef sqrt_op = with_inverse_slope("sqrt", [](T x, T y) {
  // A norm has a kink at zero, and no pole. Files spell norms out, and PyTorch takes them to be flat there.
  return is_sum_of_squares(x) ? where(equal(y, 0), std::numeric_limits<double>::infinity(), y * 2) : y * 2;
});
constinit const OpDef exp_op = with_slope("exp", [](T, T y) { return y; });
constinit const OpDef expm1_op = with_slope("expm1", [](T x, T) { return exp(x); });
constinit const OpDef log1p_op = with_inverse_slope("log1p", [](T x, T) { return unless_overflowed(x + 1); });
constinit const OpDef sigmoid_op = with_slope("sigmoid", [](T, T y) { return y * (1 - y); });
constinit const OpDef erf_op = with_slope("erf", [](T x, T) { return erf_derivative(x); });
constinit const OpDef erfc_op = with_slope("erfc", [](T x, T) { return -erf_derivative(x); });
constinit const OpDef sin_op = with_slope("sin", [](T x, T) { return cos(x); });
constinit const OpDef cos_op = with_slope("cos", [](T x, T) { return -sin(x); });
constinit const OpDef tan_op = with_slope("tan", [](T, T y) { return 1 + square(y); });
constinit const OpDef arcsin_op = with_inverse_slope("arcsin", [](T x, T) { return sqrt(1 - square(x)); });
constinit const OpDef arccos_op = with_inverse_slope("arccos", [](T x, T) { return -sqrt(1 - square(x)); });
constinit const OpDef arctan_op = with_inverse_slope("arctan", [](T x, T) { return 1 + square(x); });
constinit const OpDef sinh_op = with_slope("sinh", [](T x, T) { return cosh(x); });
constinit const OpDef cosh_op = with_slope("cosh", [](T x, T) { return sinh(x); });
constinit const OpDef tanh_op = with_slope("tanh", [](T, T y) { return 1 - square(y); });
constinit const OpDef arcsinh_op = with_inverse_slope("arcsinh", [](T x, T) { return sqrt(square(x) + 1); });
constinit const OpDef arccosh_op = with_inverse_slope("arccosh", [](T x, T) { return sqrt(square(x) - 1); });
constinit const OpDef arctanh_op = with_inverse_slope("arctanh", [](T x, T) { return 1 - square(x); });

constinit const OpDef log_op{
    .name = "log",
    .kind = OpKind::elementwise,
    .infer = float_elementwise,
    .vjp = [](const VjpArgs& op) -> Tensors { return {divide_gradient(op.grad(), unless_overflowed(op.input(0)))}; },
    .expand = [](const ir::Node&, const Tensors& inputs, Lowerer&) -> Tensors { return {log(inputs[0])}; },
};

constinit const OpDef arctan2_op{
    .name = "arctan2",
    .kind = OpKind::elementwise,
    .infer = float_elementwise,
    .vjp = [](const VjpArgs& op) -> Tensors {
      const Tensor scaled = divide_gradient(op.grad(), square(op.input(0)) + square(op.input(1)));
      return {strong_multiply(scaled, op.input(1)), -strong_multiply(scaled, op.input(0))};
    },
};

Tensor log(Tensor x) {
  // A user's graph keeps all its nodes, so that they can be edited.
  const Tensor stable = x->graph().stage() == ir::Graph::Stage::lowered ? stable_logarithm(x) : Tensor();
  return stable ? stable : apply(log_op, x);
}

Tensor sqrt(Tensor x) { return apply(sqrt_op, x); }
Tensor exp(Tensor x) { return apply(exp_op, x); }
Tensor expm1(Tensor x) { return apply(expm1_op, x); }
Tensor log2(Tensor x) { return log_in_base(x, std::numbers::ln2); }
Tensor log10(Tensor x) { return log_in_base(x, std::numbers::ln10); }
Tensor log1p(Tensor x) { return apply(log1p_op, x); }
Tensor sigmoid(Tensor x) { return apply(sigmoid_op, x); }
Tensor erf(Tensor x) { return apply(erf_op, x); }
Tensor erfc(Tensor x) { return apply(erfc_op, x); }
Tensor sin(Tensor x) { return apply(sin_op, x); }
Tensor cos(Tensor x) { return apply(cos_op, x); }
Tensor tan(Tensor x) { return apply(tan_op, x); }
Tensor arcsin(Tensor x) { return apply(arcsin_op, x); }
Tensor arccos(Tensor x) { return apply(arccos_op, x); }
Tensor arctan(Tensor x) { return apply(arctan_op, x); }
Tensor sinh(Tensor x) { return apply(sinh_op, x); }
Tensor cosh(Tensor x) { return apply(cosh_op, x); }
Tensor tanh(Tensor x) { return apply(tanh_op, x); }
Tensor arcsinh(Tensor x) { return apply(arcsinh_op, x); }
Tensor arccosh(Tensor x) { return apply(arccosh_op, x); }
Tensor arctanh(Tensor x) { return apply(arctanh_op, x); }
Tensor arctan2(const Operand& y, const Operand& x) { return emit(arctan2_op, unify({y, x}, true)); }

}  // namespace regraft::ops
