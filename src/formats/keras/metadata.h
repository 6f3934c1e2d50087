#pragma once

#include "formats/layer_settings.h"

namespace regraft::keras {

/// Adds what the description of a layer in a SavedModel of Keras 2 says about training.
void read_metadata(const SavedLayer& layer, LayerSettings& record);

}  // namespace regraft::keras
