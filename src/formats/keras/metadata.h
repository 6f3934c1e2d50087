#pragma once

#include "formats/tf/record.h"

namespace regraft::keras {

/// Adds what the description of a layer in a SavedModel of Keras 2 says about training.
void read_metadata(const tf::SavedLayer& layer, tf::TrainingRecord& record);

}  // namespace regraft::keras
