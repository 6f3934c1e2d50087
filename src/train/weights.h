#pragma once

#include <unordered_set>

#include "regraft/train.h"

// Choosing what to train.
namespace regraft::optim {

struct Choice {
  /// Each once, under the names that their users know.
  NamedTensors weights;
  /// Those that were asked for one by one, and so must have a gradient.
  std::unordered_set<Tensor> required;
};

Choice choose_weights(const Graph& graph, const StepOptions& options);

}  // namespace regraft::optim
