#pragma once

#include <string>

#include "regraft/ops.h"

namespace regraft::optim {

/// One weight's part in a step, as an optimizer's rule sees it.
class Update {
 public:
  virtual ~Update() = default;

  /// The weight and its gradient are at least float32, and so is the state.
  Tensor weight;
  Tensor gradient;
  /// float64 scalars: the learning rate, and how many updates came before this one.
  Tensor rate;
  Tensor updates;

  /// A variable of the weight's shape. Its name is part of the checkpoint format.
  virtual Tensor state(const std::string& name, double initial = 0) = 0;
  /// Has the update leave `value` in the variable, and returns it.
  virtual Tensor store(Tensor variable, Tensor value) = 0;

  /// A scalar that was worked out in float64, ready to meet the weight.
  Tensor narrowed(Tensor scalar) const { return ops::cast(scalar, weight.dtype()); }
};

/// What `minimize` added to the loss when it made this step, for the model's regularisers. Null if nothing.
Tensor penalty_of(Node step);

}  // namespace regraft::optim
