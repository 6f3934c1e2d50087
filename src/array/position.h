#pragma once

#include "regraft/array.h"
#include "regraft/message.h"

namespace regraft {

/// An index from the start of an axis. A negative one counts from its end.
inline int64_t checked_index(int64_t index, int64_t size) {
  if (index < -size || index >= size) fail("index {} is out of range for an axis of size {}", index, size);
  return index < 0 ? index + size : index;
}

/// The coordinates of the element at `offset` in row-major order.
inline Shape position_of(int64_t offset, const Shape& shape) {
  Shape position(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; offset /= shape[axis]) position[axis] = offset % shape[axis];
  return position;
}

}  // namespace regraft
