#pragma once

#include "ir/graph.h"

namespace regraft {

/// The gradient of the sum of `y`, with its negative part dropped wherever it enters a ReLU or a ReLU6. Both are
/// lowered.
Tensor build_guided_gradient(Tensor y, Tensor x);

}  // namespace regraft
