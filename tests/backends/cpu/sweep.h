#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <initializer_list>
#include <random>
#include <vector>

#include "regraft/regraft.h"

// Seeded problems for the kernels, with the structure that real data has, and the comparison with a plain sum.
namespace regraft::test {

class Draw {
 public:
  explicit Draw(uint64_t seed) : bits_(seed) {}

  int64_t between(int64_t low, int64_t high) { return low + static_cast<int64_t>(bits_() % (high - low + 1)); }
  int64_t among(std::initializer_list<int64_t> choices) { return choices.begin()[bits_() % choices.size()]; }
  bool one_in(int64_t count) { return between(1, count) == 1; }
  int threads() { return static_cast<int>(among({1, 2, 2, 5, 16, 64})); }

  Array noise(const Shape& shape);
  /// Whole numbers up to `most` in size, whose sums are exact in any order.
  Array integers(const Shape& shape, int64_t most);
  /// [batch, channels, spatial...]. Mostly with zeros, flat patches, stripes, copies or huge outliers.
  Array images(const Shape& shape);
  /// [outputs, inputs, kernel...]. Sometimes pruned.
  Array filters(const Shape& shape);
  /// Sometimes adds a few infinities and NaNs.
  Array spoiled(Array array);

 private:
  float number() { return static_cast<float>(static_cast<double>(bits_() >> 11) * 0x1p-52 - 1); }

  std::mt19937_64 bits_;
};

/// Calls `check` with the seeds from 0 to `count`, until one fails. REGRAFT_SWEEP="FIRST END" chooses others.
void sweep(int count, const std::function<void(Draw&)>& check);

/// Sums in float64, each with the sum of the sizes of its terms.
struct Sums {
  explicit Sums(const Shape& shape) : values(element_count(shape)), sizes(values.size()) {}

  void add(int64_t at, double term) {
    values[at] += term;
    sizes[at] += std::abs(term);
  }

  std::vector<double> values;
  std::vector<double> sizes;
};

/// Whether each element is right to within rounding of its own terms. So a sum of zeros must be exactly zero, and what
/// is not finite must be so in the same way.
::testing::AssertionResult agrees(const Array& actual, const Sums& expected);

/// Whether equal sums give equal elements, within each run of `length` elements.
::testing::AssertionResult keeps_ties(const Array& actual, const Sums& expected, int64_t length);

}  // namespace regraft::test
