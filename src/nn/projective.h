#pragma once

#include "ops/builder.h"

// Rotating, shearing and zooming images as TensorFlow does, and so Keras's augmentations.
namespace regraft::ops {

/// What lies around an image.
enum class Surroundings : uint8_t { constant, reflect, wrap, nearest };

struct Projection {
  /// Nearest or linear.
  Interpolation method;
  Surroundings surroundings;
  Operand fill = 0;
};

/// Images are [batch, height, width, channels]. Each has, or all share, the first 8 entries of a 3 by 3 matrix, which
/// takes (column, row, 1) of the result to a place in the image.
Tensor project_images(Tensor images, Tensor transforms, Tensor size, const Projection& how);

}  // namespace regraft::ops
