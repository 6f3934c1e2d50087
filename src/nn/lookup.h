#pragma once

#include "ops/builder.h"

// Searching tables that are known while a graph is built.
namespace regraft::ops {

/// For each element of `x`, the position of the last of `count` ascending keys that is not above it, or else of the
/// first. They start at the element's entry of `first`, or at 0.
Tensor search_sorted(Tensor keys, int64_t count, Tensor x, Tensor first = {});

/// The positions of the distinct keys, in the order of the keys. Of equal ones the last counts. NaN is left out.
Shape sorted_positions(const Array& keys);

/// For each element of `x`, the row of `values` at the position of that key, or else `fallback`, which broadcasts
/// against the result. The keys are a vector of integers or floats, in any order. NaN is a key like any other.
Tensor look_up(Tensor x, const Array& keys, Tensor values, const Operand& fallback);

}  // namespace regraft::ops
