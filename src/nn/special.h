#pragma once

#include "ops/builder.h"

// Formulas that in float64 are accurate enough to be differentiated as they stand.
namespace regraft::ops {

Tensor erfinv(Tensor x);
/// The inverse of the standard normal distribution function.
Tensor normal_quantile(Tensor p);

}  // namespace regraft::ops
