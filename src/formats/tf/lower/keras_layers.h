#pragma once

#include "ir/node.h"

namespace regraft::tf {

/// Keras 2 marks the function of a standard LSTM or GRU, so that TensorFlow can put cuDNN's layer in its place. This
/// gives the outputs of a call to one from a single core op, and nothing for any other call.
Tensors lower_marked_layer(const ir::Node& call, const Tensors& inputs);

}  // namespace regraft::tf
