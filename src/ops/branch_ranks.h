#pragma once

#include "ops/builder.h"

namespace regraft::ops {

/// As `cond`, beside which it is defined, but a result whose rank differs between the branches has none. Only a file
/// can hold that.
Tensors cond_across_ranks(Tensor predicate, const std::function<Tensors()>& if_true,
                          const std::function<Tensors()>& if_false);

}  // namespace regraft::ops
