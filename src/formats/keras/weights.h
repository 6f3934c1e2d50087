#pragma once

#include "formats/keras/hdf5_file.h"
#include "formats/keras/model.h"

// Neither container stores a weight under a name that can be relied on. Both throw unless each layer has exactly the
// weights that its class and options call for.
namespace regraft::keras {

/// For a .keras archive, whose paths spell out classes and positions: `layers/dense_1/vars/0`.
void read_weights_by_path(Model& model, const Hdf5File& file);

/// For a .h5 file, which has one list for each outermost layer.
void read_weights_in_order(Model& model, const Hdf5File& file);

}  // namespace regraft::keras
