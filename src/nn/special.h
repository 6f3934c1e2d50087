#pragma once

#include "ops/builder.h"

// Special functions, as formulas that can be differentiated as they stand.
namespace regraft::ops {

/// As `running_sum`, of the exponentials, and then the logarithm.
Tensor running_logsumexp(Tensor x, int64_t axis, bool exclusive, bool reverse);

// These two are accurate in float64.
Tensor erfinv(Tensor x);
/// The inverse of the standard normal distribution function.
Tensor normal_quantile(Tensor p);

}  // namespace regraft::ops
