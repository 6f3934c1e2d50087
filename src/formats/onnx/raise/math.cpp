// Functions of one float. onnxruntime has many of them for float32 alone, so those are composed for float64.
#include <cmath>
#include <numbers>

#include "formats/onnx/raise/table.h"
#include "ops/elementwise.h"

namespace regraft::onnx {
namespace {

using namespace ops;
using std::numbers::pi;

Tensor unless_double(const CoreNode& n, std::string_view op, Tensor (*composed)(Tensor)) {
  return n.dtype() == DType::float64 ? composed(n.input(0)) : n.as(op, n.inputs());
}

/// Scaling by what was really added to 1 cancels the rounding of that sum.
Tensor composed_log1p(Tensor x) {
  const Tensor sum = x + 1;
  const Tensor added = sum - 1;
  return where(equal(added, 0), x, log(sum) * where(equal(added, x), 1, x / added));
}

Tensor composed_expm1(Tensor x) { return tanh(x * 0.5) * (exp(x) + 1); }
Tensor composed_cos(Tensor x) { return 1 - 2 * square(sin(x * 0.5)); }
Tensor composed_tan(Tensor x) { return sin(x) / cos(x); }
Tensor composed_sinh(Tensor x) { return (expm1(x) - expm1(-x)) * 0.5; }
Tensor composed_cosh(Tensor x) { return (exp(x) + exp(-x)) * 0.5; }

/// Corrects the float32 angle by the tangent of its error, which is too small to differ from the error itself.
Tensor composed_arctan(Tensor x) {
  x = clip(x, -1e30, 1e30);
  const Tensor rough = cast(arctan(cast(x, DType::float32)), x.dtype());
  return rough + (x * cos(rough) - sin(rough)) / (cos(rough) + x * sin(rough));
}

Tensor composed_arcsin(Tensor x) { return arctan(x / sqrt((1 - x) * (1 + x))); }
Tensor composed_arccos(Tensor x) { return 2 * arctan(sqrt((1 - x) / (1 + x))); }
Tensor composed_arccosh(Tensor x) { return log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)); }
Tensor composed_arctanh(Tensor x) { return (log1p(x) - log1p(-x)) * 0.5; }

Tensor composed_arcsinh(Tensor x) {
  const Tensor size = abs(x);
  const Tensor moderate = log1p(size + square(size) / (1 + sqrt(1 + square(size))));
  return sign(x) * where(size > 1e150, log(size) + std::numbers::ln2, moderate);
}

Tensor composed_arctan2(Tensor y, Tensor x) {
  // The reciprocal tells the sign of a zero.
  const auto is_negative = [](Tensor value) { return (value < 0) | (1 / value < 0); };
  const auto unit = [&](Tensor value) { return 1 - 2 * cast(is_negative(value), value.dtype()); };
  const Tensor slope = where(equal(abs(y), abs(x)), sign(y) * unit(x), y / x);
  return arctan(slope) + where(is_negative(x), pi * unit(y), 0);
}

/// The error function is a series below this, and the complement of its tail above.
constexpr double kTailStart = 0.5;

Tensor erf_near_zero(Tensor x) {
  const auto coefficient = [](int k) {
    return std::numbers::inv_sqrtpi * (k % 2 ? -2 : 2) / (std::tgamma(k + 1) * (2 * k + 1));
  };
  constexpr int kDegree = 11;
  Tensor series = coefficient(kDegree) * square(x);
  for (int k = kDegree - 1; k > 0; --k) series = (series + coefficient(k)) * square(x);
  return (series + coefficient(0)) * x;
}

/// erfc(x) is the integral of exp(-x² - t²) x / (x² + t²) / π over all t. The trapezoidal rule gets that to within
/// exp(-π² / step²), once it is corrected for the pole at t = ix.
Tensor erfc_tail(Tensor x) {
  constexpr double kStep = 0.5;
  constexpr int kPoints = 13;
  std::vector<double> squares;
  std::vector<double> weights;
  for (int k = 0; k < kPoints; ++k) {
    squares.push_back(k * k * kStep * kStep);
    weights.push_back((k == 0 ? 1 : 2) * kStep / pi * std::exp(-squares.back()));
  }
  x = minimum(x, 30);  // The result is zero from here on.
  Tensor integral = x.has_rank() ? sum(Array(weights) / (expand_dims(square(x), {-1}) + Array(squares)), {-1})
                                 : weights[0] / square(x);
  for (int k = 1; !x.has_rank() && k < kPoints; ++k) integral = integral + weights[k] / (square(x) + squares[k]);
  return x * exp(-square(x)) * integral + where(x < pi / kStep, 2 / (1 - exp(2 * pi / kStep * x)), 0);
}

Tensor composed_erf(Tensor x) {
  return where(abs(x) < kTailStart, erf_near_zero(x), sign(x) * (1 - erfc_tail(abs(x))));
}
Tensor composed_erfc(Tensor x) { return where(x < kTailStart, 1 - erf(x), erfc_tail(abs(x))); }

constexpr Dtypes kSingleOrDouble{DType::float32, DType::float64};

constexpr Raising kMathRaisings[] = {
    {&sqrt_op, "Sqrt"},
    {&exp_op, "Exp"},
    {&log_op, "Log"},
    {&sigmoid_op, "Sigmoid"},
    {&sin_op, "Sin"},
    {&tanh_op, "Tanh"},
    {&cos_op, [](const CoreNode& n) { return unless_double(n, "Cos", composed_cos); }},
    {&tan_op, [](const CoreNode& n) { return unless_double(n, "Tan", composed_tan); }},
    {&sinh_op, [](const CoreNode& n) { return unless_double(n, "Sinh", composed_sinh); }},
    {&cosh_op, [](const CoreNode& n) { return unless_double(n, "Cosh", composed_cosh); }},
    {&arcsin_op, [](const CoreNode& n) { return unless_double(n, "Asin", composed_arcsin); }},
    {&arccos_op, [](const CoreNode& n) { return unless_double(n, "Acos", composed_arccos); }},
    {&arctan_op, [](const CoreNode& n) { return unless_double(n, "Atan", composed_arctan); }},
    {&arcsinh_op, [](const CoreNode& n) { return unless_double(n, "Asinh", composed_arcsinh); }},
    {&arccosh_op, [](const CoreNode& n) { return unless_double(n, "Acosh", composed_arccosh); }},
    {&arctanh_op, [](const CoreNode& n) { return unless_double(n, "Atanh", composed_arctanh); }},
    {&erf_op, [](const CoreNode& n) { return unless_double(n, "Erf", composed_erf); }},
    {&erfc_op, [](const CoreNode& n) { return composed_erfc(n.input(0)); }, kSingleOrDouble},
    {&expm1_op, [](const CoreNode& n) { return composed_expm1(n.input(0)); }, kSingleOrDouble},
    {&log1p_op, [](const CoreNode& n) { return composed_log1p(n.input(0)); }, kSingleOrDouble},
    {&arctan2_op, [](const CoreNode& n) { return composed_arctan2(n.input(0), n.input(1)); }, kSingleOrDouble},
};

}  // namespace

Raisings math_raisings() { return kMathRaisings; }

}  // namespace regraft::onnx
