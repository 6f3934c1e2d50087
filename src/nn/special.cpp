#include "nn/special.h"

#include <limits>
#include <numbers>

#include "ops/operands.h"
#include "ops/shape.h"

namespace regraft::ops {
namespace {

/// The inverse of erf at `x`. `tail` is 1 - |x|, which the caller may know more precisely than `x` itself.
Tensor inverse_erf(Tensor x, Tensor tail) {
  const Tensor direction = where(x < 0, -1, ones_like(x));
  const Tensor size = direction * x;
  // Winitzki's approximation is good to three digits, and each of Newton's steps doubles that.
  constexpr double kShape = 0.147;
  const Tensor logarithm = log(tail * (1 + size));
  const Tensor middle = 2 / (std::numbers::pi * kShape) + 0.5 * logarithm;
  Tensor z = stop_gradient(sqrt(relu(sqrt(square(middle) - logarithm / kShape) - middle)));
  for (int step = 0; step < 4; ++step) {
    // In the tail it is the logarithm of erfc that is nearly straight.
    const Tensor excess = where(size < 0.5, erf(z) - size, erfc(z) * log(tail / erfc(z)));
    z = z - excess * exp(square(z)) / (2 * std::numbers::inv_sqrtpi);
  }
  return direction * where(equal(tail, 0), std::numeric_limits<double>::infinity(), z);
}

}  // namespace

// Step by step, since no one shift keeps every prefix in range.
Tensor running_logsumexp(Tensor x, int64_t axis, bool exclusive, bool reverse) {
  const Tensor rows = moveaxis(widened(x), axis, 0);
  const Tensor nothing =
      full(graph_of(x), dims_between(rows, 1, rows.rank()), -std::numeric_limits<double>::infinity(), rows.dtype());
  const auto step = [&](const Tensors& state, const Tensors& row) -> Scanned {
    const Tensor total = logsumexp(stack({state[0], row[0]}), {0});
    return {{total}, {exclusive ? state[0] : total}};
  };
  return as(moveaxis(scan(step, {nothing}, {rows}, reverse).outputs[0], 0, axis), x.dtype());
}

Tensor erfinv(Tensor x) { return inverse_erf(x, 1 - abs(x)); }

Tensor normal_quantile(Tensor p) { return std::numbers::sqrt2 * inverse_erf(2 * p - 1, 2 * minimum(p, 1 - p)); }

}  // namespace regraft::ops
