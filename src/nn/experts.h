#pragma once

#include <functional>

#include "ops/builder.h"

// Mixtures of experts.
namespace regraft::ops {

/// [rows, k, width]: what each of the k experts that a row of `x` chose makes of it. `expert(index, rows)` runs once
/// for each that was chosen at all, so no matrix is copied for each row that uses it.
Tensor dispatch_to_experts(Tensor x, Tensor choices, Tensor experts, Tensor width,
                           const std::function<Tensor(Tensor, Tensor)>& expert);

}  // namespace regraft::ops
