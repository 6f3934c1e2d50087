#pragma once

#include "regraft/array.h"

namespace regraft {

/// The coordinates of the element at `offset` in row-major order.
inline Shape position_of(int64_t offset, const Shape& shape) {
  Shape position(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; offset /= shape[axis]) position[axis] = offset % shape[axis];
  return position;
}

}  // namespace regraft
