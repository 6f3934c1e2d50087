#pragma once

#include <cstdint>
#include <optional>

#include "regraft/tensor.h"

namespace regraft::train {

/// Elements of the float variables that lead to a loss.
struct ParameterCounts {
  int64_t trained = 0;
  /// Those that nothing changes. Statistics that follow the batches are neither.
  int64_t frozen = 0;
  /// Those of either kind that several layers read. Unknown if the model cannot be lowered before it is fed.
  std::optional<int64_t> tied = {};
};

ParameterCounts count_parameters(Node step, Tensor loss, bool training);

}  // namespace regraft::train
