#pragma once

#include <cstdint>

#include "regraft/dtype.h"

namespace regraft {

/// Converts `count` elements between any two dtypes, by the rules of Array::cast.
void convert(const void* from, DType from_dtype, void* to, DType to_dtype, int64_t count);

}  // namespace regraft
