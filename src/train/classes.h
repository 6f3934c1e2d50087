#pragma once

#include <vector>

#include "regraft/ops.h"

// What `attach_loss` shares with the cross-entropies. Unless told, they look for the classes along the last axis, and
// along axis 1, where a model with channels first has them.
namespace regraft::losses {

/// Those of the two, the last first, that leave the shape of the labels when they are taken from that of the logits.
std::vector<int> axes_indexed_by(const Dims& labels, const Dims& logits);

/// How much float labels look like distributions along an axis, as an int64 scalar: 2 if they add up to 1 everywhere,
/// 1 if some add up to 0, as padding does, and otherwise 0.
Tensor distribution_fit(Tensor labels, int64_t axis);

/// A probability that was computed may be this far outside [0, 1].
inline constexpr double kRangeTolerance = 1e-4;

}  // namespace regraft::losses
