#pragma once

#include "regraft/tensor.h"

namespace regraft::tf {

/// The inverse of the standard normal distribution function.
Tensor normal_quantile(Tensor p);

}  // namespace regraft::tf
