#pragma once

#include <gtest/gtest.h>

#include <functional>

#include "regraft/regraft.h"

namespace regraft::test {

using Values = std::vector<double>;

/// A vector unless `shape` is given.
Array floats(const std::vector<float>& values, const std::optional<Shape>& shape = {});
Array doubles(const Values& values, const std::optional<Shape>& shape = {});
Array integers(const std::vector<int64_t>& values, const std::optional<Shape>& shape = {});

/// 0, 1, 2, ... as float32.
Array counting(const Shape& shape);
/// Seeded, in [-1, 1).
Array noise(const Shape& shape, DType dtype = DType::float64);

::testing::AssertionResult holds(const Array& array, const Shape& shape, const Values& values, double tolerance = 1e-6);
/// For a tensor that needs no feeds.
::testing::AssertionResult holds(Tensor tensor, const Shape& shape, const Values& values, double tolerance = 1e-6);

/// Compares the gradient of `sum(y)` at `x = at` with central differences.
::testing::AssertionResult matches_differences(Tensor y, Tensor x, const Array& at);

/// Whether `action` throws an Error of one line that has all of `words`, and is of this kind if one is given.
::testing::AssertionResult fails(const std::function<void()>& action, const std::vector<std::string>& words,
                                 std::optional<Error::Kind> kind = {});

std::vector<std::string> names(const NamedTensors& tensors);

}  // namespace regraft::test
