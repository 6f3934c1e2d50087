#pragma once

#include "regraft/array.h"
#include "regraft/message.h"

namespace regraft {

/// An index from the start of an axis. A negative one counts from its end.
inline int64_t checked_index(int64_t index, int64_t size) {
  if (index < -size || index >= size) fail("index {} is out of range for an axis of size {}", index, size);
  return index < 0 ? index + size : index;
}

}  // namespace regraft
