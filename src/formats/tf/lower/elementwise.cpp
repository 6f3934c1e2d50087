// Arithmetic, elementary functions, comparisons and casts.
#include <algorithm>

#include "formats/tf/lower/common.h"
#include "formats/tf/lower/derivatives.h"
#include "nn/bitcast.h"
#include "ops/chain_rule.h"

namespace regraft::tf {
namespace {

using namespace ops;

Tensor add_n(const TfNode& n) {
  Tensor total = n.input(0);
  for (const Tensor term : n.inputs_from(1)) {
    if (!compatible(total->type(), term->type())) fail("the shapes of {} and {} differ", total->type(), term->type());
    total = total->type().is_list() ? list_add(total, term) : total + term;
  }
  return total;
}

/// Whether `x` is certain to be made of sizes, for which all kinds of division agree and stay symbolic.
bool is_sizes(Tensor x) {
  const std::optional<Dims> elements = x->facts().symbolic_elements();
  return elements && std::ranges::all_of(*elements, &Dim::is_nonnegative);
}

Tensor floor_div(Tensor a, Tensor b) {
  if (is_float(a.dtype())) return floor(a / b);
  return is_sizes(a) && is_sizes(b) ? truncate_divide(a, b) : floor_divide(a, b);
}

Tensor floor_mod(Tensor a, Tensor b) { return is_sizes(a) && is_sizes(b) ? a - floor_div(a, b) * b : a % b; }

Tensor truncate_div(Tensor a, Tensor b) {
  const Tensor quotient = truncate_divide(a, b);
  return is_inexact(a.dtype()) ? where(quotient < 0, ceil(quotient), floor(quotient)) : quotient;
}

Tensor xdivy(Tensor x, Tensor y) { return divide_unless(equal(x, 0), x, y); }

Tensor mul_no_nan(Tensor a, Tensor b) { return where(equal(b, 0) & ~isfinite(a), 0, a) * b; }

/// x * logarithm(y), but 0 wherever x is.
template <Tensor (*Logarithm)(Tensor)>
Tensor times_logarithm(Tensor x, Tensor y) {
  return x * Logarithm(where(equal(x, 0) & ~isfinite(Logarithm(y)), 1, y));
}

Tensor squared_difference(Tensor a, Tensor b) { return is_complex(a.dtype()) ? conj(a - b) * (a - b) : square(a - b); }
Tensor reciprocal(Tensor x) { return truncate_divide(1, x); }
Tensor rsqrt(Tensor x) { return 1 / sqrt(x); }
/// Of bounds that cross, the lower wins.
Tensor clip_by_value(const TfNode& n) { return clip(n.input(0), n.input(1), first_maximum(n.input(2), n.input(1))); }

// Each of these is given the forward op's result.
Tensor reciprocal_grad(Tensor y, Tensor grad) { return scale_gradient(grad, -square(y)); }
Tensor sqrt_grad(Tensor y, Tensor grad) { return divide_gradient(0.5 * grad, y); }
Tensor rsqrt_grad(Tensor y, Tensor grad) { return scale_gradient(scale_gradient(-0.5 * grad, y), square(y)); }
Tensor sigmoid_grad(Tensor y, Tensor grad) { return scale_gradient(grad, y * (1 - y)); }
Tensor tanh_grad(Tensor y, Tensor grad) { return scale_gradient(grad, 1 - square(y)); }

bool cannot_broadcast(Tensor a, Tensor b) {
  for (int axis = -std::min(a.rank(), b.rank()); axis < 0; ++axis) {
    const Dim& first = a->type().dim(axis);
    const Dim& second = b->type().dim(axis);
    if (!compatible(first, second) && first != 1 && second != 1) return true;
  }
  return false;
}

Tensor is_equal(const TfNode& n) {
  if (!n.attr("incompatible_shape_error", true) && cannot_broadcast(n.input(0), n.input(1))) {
    return constant(n.graph(), Array::scalar(false));
  }
  return equal(n.input(0), n.input(1));
}

Tensor is_not_equal(const TfNode& n) { return ~is_equal(n); }
Tensor approximate_equal(const TfNode& n) { return abs(n.input(0) - n.input(1)) < n.attr("tolerance", 1e-5); }

/// A count outside the width of the dtype is clamped.
template <auto Shift>
Tensor shift(Tensor x, Tensor count) {
  return Shift(x, clip(count, 0, static_cast<int>(8 * size_of(x.dtype())) - 1));
}

Tensor select_v1(const TfNode& n) { return select_rows(n.input(0), n.input(1), n.input(2)); }
Tensor select(const TfNode& n) { return where(n.input(0), n.input(1), n.input(2)); }

Tensor convert(const TfNode& n) {
  const DType from = n.input(0).dtype();
  const DType to = n.dtype("DstT");
  if (n.attr("Truncate", false) && is_inexact(from) && is_inexact(to) && promote(real_dtype(from), to) != to) {
    unsupported("casting from {} to {} by truncation is not supported", from, to);
  }
  return cast(n.input(0), to);
}

Tensor to_bool(Tensor x) { return identity(truth_of(x)); }

Tensor prevent_gradient(const TfNode& n) {
  return forbid_gradient(n.input(0),
                         text("the model forbids a gradient through this node: {}", quote(n.attr("message", ""))));
}

Tensor check_numerics(const TfNode& n) {
  const std::string message = text("the tensor has a NaN or an infinity: {}", quote(n.attr("message", "")));
  return require(identity(n.input(0)), all(isfinite(n.input(0))), message);
}

constexpr Lowering kElementwiseOps[] = {
    {"Add AddV2", binary<add>},
    {"AddN", add_n},
    {"Sub", binary<subtract>},
    {"Mul", binary<multiply>},
    {"MulNoNan", binary<mul_no_nan>},
    {"Div RealDiv", binary<truncate_divide>},
    {"DivNoNan", binary<divide_no_nan>},
    {"FloorDiv", binary<floor_div>},
    {"TruncateDiv", binary<truncate_div>},
    {"FloorMod", binary<floor_mod>},
    {"Mod TruncateMod", binary<fmod>},
    {"Pow", binary<safe_power>},
    {"Maximum", binary<first_maximum>},
    {"Minimum", binary<first_minimum>},
    {"ClipByValue", clip_by_value, kAllInputs, {}, "*,*,*"},
    {"SquaredDifference", binary<squared_difference>},
    {"Xdivy", binary<xdivy>},
    {"Xlogy", binary<times_logarithm<log>>},
    {"Xlog1py", binary<times_logarithm<log1p>>},
    {"Atan2", binary<arctan2>},

    {"Complex", binary<complex>, kAllInputs, "out"},
    {"Real", unary<real>},
    {"Imag", unary<imag>},
    {"Conj", unary<conj>},
    {"Angle", unary<angle>},
    {"ComplexAbs", unary<abs>},

    {"Neg", unary<negative>},
    {"Abs", unary<abs>},
    {"Sign", unary<sign>},
    {"Floor", unary<floor>},
    {"Ceil", unary<ceil>},
    {"Round Rint", unary<round>},
    {"Square", unary<square>},
    {"Sqrt", unary<sqrt>},
    {"Rsqrt", unary<rsqrt>},
    {"Inv Reciprocal", unary<reciprocal>},
    {"Exp", unary<exp>},
    {"Expm1", unary<expm1>},
    {"Log", unary<log>},
    {"Log1p", unary<log1p>},
    {"Sigmoid", unary<sigmoid>},
    {"Erf", unary<erf>},
    {"Erfc", unary<erfc>},
    {"Sin", unary<sin>},
    {"Cos", unary<cos>},
    {"Tan", unary<tan>},
    {"Asin", unary<arcsin>},
    {"Acos", unary<arccos>},
    {"Atan", unary<arctan>},
    {"Sinh", unary<sinh>},
    {"Cosh", unary<cosh>},
    {"Tanh", unary<tanh>},
    {"Asinh", unary<arcsinh>},
    {"Acosh", unary<arccosh>},
    {"Atanh", unary<arctanh>},

    {"InvGrad ReciprocalGrad", binary<reciprocal_grad>, kAllInputs, {}, "*,*"},
    {"SqrtGrad", binary<sqrt_grad>, kAllInputs, {}, "*,*"},
    {"RsqrtGrad", binary<rsqrt_grad>, kAllInputs, {}, "*,*"},
    {"SigmoidGrad", binary<sigmoid_grad>, kAllInputs, {}, "*,*"},
    {"TanhGrad", binary<tanh_grad>, kAllInputs, {}, "*,*"},

    {"Equal", is_equal},
    {"NotEqual", is_not_equal},
    {"ApproximateEqual", approximate_equal, kAllInputs, {}, "*,*"},
    {"Less", binary<less>},
    {"LessEqual", binary<less_equal>},
    {"Greater", binary<greater>},
    {"GreaterEqual", binary<greater_equal>},
    {"IsNan", unary<isnan>},
    {"IsInf", unary<isinf>},
    {"IsFinite", unary<isfinite>},
    {"LogicalAnd BitwiseAnd", binary<bitwise_and>},
    {"LogicalOr BitwiseOr", binary<bitwise_or>},
    {"LogicalNot Invert", unary<invert>},
    {"BitwiseXor", binary<bitwise_xor>},
    {"LeftShift", binary<shift<left_shift>>},
    {"RightShift", binary<shift<right_shift>>},
    {"Select", select_v1, kAllInputs, {}, ",*,*"},
    {"SelectV2", select},
    {"Cast", convert},
    {"Bitcast", [](const TfNode& n) { return bitcast(n.input(0), n.dtype("type")); }, kNoInputs},
    {"ToBool", unary<to_bool>},

    {"Identity Snapshot DeepCopy GuaranteeConst DebugGradientIdentity", unary<identity>},
    {"IdentityN", identity_n, kAllInputs, "output*T"},
    {"StopGradient", unary<stop_gradient>, kNoInputs},
    {"PreventGradient", prevent_gradient},
    {"CheckNumerics CheckNumericsV2", check_numerics},
};

}  // namespace

Lowerings elementwise_lowerings() { return kElementwiseOps; }

}  // namespace regraft::tf
