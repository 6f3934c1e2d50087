// Special functions, as formulas in float64 that are accurate enough to be differentiated as they stand.

#include <cmath>
#include <limits>
#include <numbers>

#include "formats/tf/lower/common.h"
#include "nn/special.h"

namespace regraft::tf {

using namespace ops;

namespace {

using std::numbers::pi;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// B2, B4, ..., for Stirling's series.
constexpr double kBernoulli[] = {1.0 / 6, -1.0 / 30, 1.0 / 42, -1.0 / 30, 5.0 / 66, -691.0 / 2730, 7.0 / 6};
/// From here on, that many terms reach the precision of a float64.
constexpr int kStirlingFrom = 10;

/// The sum of B2k / (divisor(k) * x^2k).
Tensor bernoulli_series(Tensor x, int (*divisor)(int)) {
  const Tensor inverse_square = square(1 / x);
  Tensor total = zeros_like(x);
  for (int k = std::size(kBernoulli); k > 0; --k) total = (total + kBernoulli[k - 1] / divisor(k)) * inverse_square;
  return total;
}

/// Both gamma functions are reflected to reach arguments below zero, and have a period of 1 in the correction.
Tensor reflection_angle(Tensor x, Tensor reflected) { return pi * where(reflected, x - round(x), 0.25); }

Tensor log_gamma(Tensor x) {
  const Tensor reflected = x < 0;
  const Tensor positive = where(reflected, 1 - x, x);
  const Tensor z = positive + kStirlingFrom;
  Tensor value = (z - 0.5) * (log(z) - 1) + (0.5 * std::log(2 * pi) - 0.5) +
                 z * bernoulli_series(z, [](int k) { return 2 * k * (2 * k - 1); });
  for (int step = 0; step < kStirlingFrom; ++step) value = value - log(positive + step);
  value = where(reflected, log(pi / abs(sin(reflection_angle(x, reflected)))) - value, value);
  return where(isinf(x), kInfinity, value);
}

Tensor digamma(Tensor x) {
  const Tensor reflected = x <= 0;
  const Tensor positive = where(reflected, 1 - x, x);
  const Tensor z = positive + kStirlingFrom;
  Tensor value = log(z) - 0.5 / z - bernoulli_series(z, [](int k) { return 2 * k; });
  for (int step = 0; step < kStirlingFrom; ++step) value = value - 1 / (positive + step);
  const Tensor angle = reflection_angle(x, reflected);
  return where(equal(angle, 0), std::nan(""), where(reflected, value - pi / tan(angle), value));
}

template <Tensor (*Function)(Tensor)>
Tensor in_float64(const TfNode& n) {
  expect_float(n.input(0)->type());
  return cast(Function(cast(n.input(0), DType::float64)), n.input(0).dtype());
}

constexpr Lowering kSpecial[] = {
    {"Lgamma", in_float64<log_gamma>},
    {"Digamma", in_float64<digamma>},
    {"Erfinv", in_float64<erfinv>},
    {"Ndtri", in_float64<normal_quantile>},
};

}  // namespace

Lowerings special_lowerings() { return kSpecial; }

}  // namespace regraft::tf
