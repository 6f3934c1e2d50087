#include <numbers>

#include "core/elementwise.h"

namespace regraft::ops {
namespace {

/// The chain rule for a function of one float: `rule(g, x, y)` is g times the slope at x, where the value is y.
template <class Rule>
constexpr OpDef function(std::string_view name, Rule /*rule*/) {
  return {
      .name = name,
      .kind = OpKind::elementwise,
      .infer = float_elementwise,
      .vjp = [](const VjpArgs& op) -> Tensors { return {Rule{}(op.grad(), op.input(0), op.output())}; },
  };
}

using T = Tensor;

Tensor erf_slope(Tensor x) { return 2 * std::numbers::inv_sqrtpi * exp(-square(x)); }

Tensor apply(const OpDef& op, Tensor x) { return emit(op, {to_float(x)}); }

}  // namespace

constinit const OpDef sqrt_op = function("sqrt", [](T g, T, T y) { return g / (y * 2); });
constinit const OpDef exp_op = function("exp", [](T g, T, T y) { return g * y; });
constinit const OpDef expm1_op = function("expm1", [](T g, T x, T) { return g * exp(x); });
constinit const OpDef log_op = function("log", [](T g, T x, T) { return g / x; });
constinit const OpDef log1p_op = function("log1p", [](T g, T x, T) { return g / (x + 1); });
constinit const OpDef sigmoid_op = function("sigmoid", [](T g, T, T y) { return g * (y * (1 - y)); });
constinit const OpDef erf_op = function("erf", [](T g, T x, T) { return g * erf_slope(x); });
constinit const OpDef erfc_op = function("erfc", [](T g, T x, T) { return -g * erf_slope(x); });
constinit const OpDef sin_op = function("sin", [](T g, T x, T) { return g * cos(x); });
constinit const OpDef cos_op = function("cos", [](T g, T x, T) { return -g * sin(x); });
constinit const OpDef tan_op = function("tan", [](T g, T, T y) { return g * (1 + square(y)); });
constinit const OpDef arcsin_op = function("arcsin", [](T g, T x, T) { return g / sqrt(1 - square(x)); });
constinit const OpDef arccos_op = function("arccos", [](T g, T x, T) { return -g / sqrt(1 - square(x)); });
constinit const OpDef arctan_op = function("arctan", [](T g, T x, T) { return g / (1 + square(x)); });
constinit const OpDef sinh_op = function("sinh", [](T g, T x, T) { return g * cosh(x); });
constinit const OpDef cosh_op = function("cosh", [](T g, T x, T) { return g * sinh(x); });
constinit const OpDef tanh_op = function("tanh", [](T g, T, T y) { return g * (1 - square(y)); });
constinit const OpDef arcsinh_op = function("arcsinh", [](T g, T x, T) { return g / sqrt(square(x) + 1); });
constinit const OpDef arccosh_op = function("arccosh", [](T g, T x, T) { return g / sqrt(square(x) - 1); });
constinit const OpDef arctanh_op = function("arctanh", [](T g, T x, T) { return g / (1 - square(x)); });

constinit const OpDef arctan2_op{
    .name = "arctan2",
    .kind = OpKind::elementwise,
    .infer = float_elementwise,
    .vjp = [](const VjpArgs& op) -> Tensors {
      const Tensor scaled = op.grad() / (square(op.input(0)) + square(op.input(1)));
      return {scaled * op.input(1), -scaled * op.input(0)};
    },
};

Tensor sqrt(Tensor x) { return apply(sqrt_op, x); }
Tensor exp(Tensor x) { return apply(exp_op, x); }
Tensor expm1(Tensor x) { return apply(expm1_op, x); }
Tensor log(Tensor x) { return apply(log_op, x); }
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
