#pragma once

#include <functional>

#include "ops/cases.h"

// Ops whose axes are an operand. In a file they may be an input: these would have too many cases for a branch each, and
// so compute with them.
namespace regraft::ops {

using AxisReduction = std::function<Tensor(Tensor, const Over&, bool keep)>;

/// False for an operand that is null or empty.
bool lists_axes(Tensor axes);

Tensor reduce_over(Tensor x, Tensor axes, bool keep, const AxisReduction& reduce);
Tensor expand_dims_at(Tensor x, Tensor axes);
Tensor squeeze_at(Tensor x, Tensor axes);

/// Python's `x[start:stop:step]` along an axis, for a step that is only known in the run. A null bound is left open.
Tensor take_range(Tensor x, int64_t axis, Tensor start, Tensor stop, Tensor step);

}  // namespace regraft::ops
