#pragma once

#include "regraft/tensor.h"

namespace regraft::optim {

/// What `minimize` added to the loss when it made this step, for the model's regularisers. Null if nothing.
Tensor penalty_of(Node step);

}  // namespace regraft::optim
