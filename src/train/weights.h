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

/// A batch normalisation without weights is frozen by its statistics: where `freeze` names them, or `weights` leaves
/// them out along with other weights. This records that in a step that was made with these options, and returns it.
Node hold_statistics(Node step, const StepOptions& options);

}  // namespace regraft::optim
