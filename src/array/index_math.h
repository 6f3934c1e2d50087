#pragma once

#include "regraft/message.h"

namespace regraft {

constexpr int64_t divide_up(int64_t size, int64_t unit) { return (size + unit - 1) / unit; }
constexpr int64_t round_up(int64_t size, int64_t unit) { return divide_up(size, unit) * unit; }

/// An index from the start of an axis. A negative one counts from its end.
inline int64_t checked_index(int64_t index, int64_t size) {
  if (index < -size || index >= size) fail("index {} is out of range for an axis of size {}", index, size);
  return index < 0 ? index + size : index;
}

}  // namespace regraft
