#pragma once

#include "regraft/graph.h"

namespace regraft {

/// Every derivative of y against x, which lie in the region at the cursor of a lowered graph. The result has the axes
/// of y and then those of x, and the dtype of x.
Tensor build_jacobian(Tensor y, Tensor x, JacobianMode mode);

}  // namespace regraft
