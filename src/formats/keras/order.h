#pragma once

#include <vector>

#include "formats/keras/model.h"

namespace regraft::keras {

/// The calls that a model's outputs need, in the order in which Keras makes them. That shows in the results, since a
/// call can take the mask off its argument, set the mode of later calls, or move statistics.
std::vector<Source> order_of_calls(const Layer& model);

}  // namespace regraft::keras
