#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "regraft/array.h"

namespace regraft {

/// A null Array is a hole. Every other owns its memory, which several lists may share.
struct List : std::vector<Array> {
  using vector::vector;
  /// Set for a tape that was not kept. It makes the element at a position again.
  std::function<Array(int64_t)> rematerialize;
};

/// What a slot holds during a run: a tensor or a list.
struct Datum {
  Array array = {};
  std::shared_ptr<List> list = {};

  /// The same value, copied if it lies in an arena or in a caller's memory, so that it can outlive them.
  Datum owned() && {
    if (array && array.is_view()) array = array.clone();
    return std::move(*this);
  }
};

}  // namespace regraft
