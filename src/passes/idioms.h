#pragma once

#include "ir/graph.h"

namespace regraft {

/// The Rewrite that shortens what TensorFlow spells at length and ONNX need not: a dense layer between two reshapes, a
/// sequence convolved as an image, upsampling by tiles, and a group norm of channels that come last.
Tensors shorten_idioms(const ir::Node& node);

}  // namespace regraft
