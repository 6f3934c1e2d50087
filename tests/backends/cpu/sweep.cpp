#include "sweep.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <map>
#include <sstream>

namespace regraft::test {

Array Draw::noise(const Shape& shape) {
  Array array = Array::empty(DType::float32, shape);
  for (float& value : array.mutable_values<float>()) value = number();
  return array;
}

Array Draw::integers(const Shape& shape, int64_t most) {
  Array array = Array::empty(DType::float32, shape);
  for (float& value : array.mutable_values<float>()) value = static_cast<float>(between(-most, most));
  return array;
}

Array Draw::images(const Shape& shape) {
  enum Kind { kNoise, kRectified, kSparse, kFewPixels, kBorder, kFlat, kStripes, kCopies, kFlatChannels, kOutlier };
  const auto kind = static_cast<Kind>(between(kNoise, kOutlier));
  const int64_t width = shape.back();
  const int64_t pixels = element_count({shape.begin() + 2, shape.end()});
  const int64_t height = pixels / width;
  const int64_t top = between(0, height / 2);
  const int64_t left = between(0, width / 2);
  const int64_t period = between(2, 7);
  const int64_t slope = between(-1, 2);
  const bool are_stripes_level = one_in(3);

  const Array source = noise(shape);
  Array array = source.clone();
  for (int64_t i = 0; i < array.size(); ++i) {
    const int64_t channel = i / pixels % shape[1];
    const int64_t row = i % pixels / width;
    const int64_t column = i % width;
    const bool is_inside = row >= top && row <= top + height / 3 && column >= left && column <= left + width / 3;
    const auto from_pixel = [&](int64_t pixel) { return source.values<float>()[i - i % pixels + pixel % pixels]; };
    float& value = array.mutable_values<float>()[i];
    if (kind == kRectified) value = std::max(value, 0.0F);
    if (kind == kSparse && !one_in(period * period * period)) value = 0;
    if (kind == kFewPixels && (row % period != 0 || column % 7 != left % 7)) value = 0;
    if (kind == kBorder && !is_inside) value = std::copysign(0.0F, value);
    if (kind == kFlat && !is_inside) value = from_pixel(0);
    if (kind == kStripes && !is_inside)
      value = from_pixel((are_stripes_level ? row : column + slope * row + height) % period);
    if (kind == kCopies && row >= height - 4 && column >= width - 4)
      value = from_pixel(row % height % 4 * width + column % 4);
    if (kind == kCopies && row < 4 && column < 4) value = from_pixel((row + height) % 4 * width + (column + width) % 4);
    if (kind == kFlatChannels && channel % period != 1) value = slope > 0 ? from_pixel(0) : 0;
    if (kind == kOutlier && row == top && column == left) value *= 1e12F;
  }
  return array;
}

Array Draw::filters(const Shape& shape) {
  enum Kind { kMostWeights, kFilters, kInputs, kOneKernel, kTaps, kOneFilter, kDense = 11 };
  const int64_t kind = between(kMostWeights, kDense);
  const int64_t taps = element_count({shape.begin() + 2, shape.end()});
  const int64_t chosen = between(0, shape[0] - 1);
  Array array = noise(shape);
  for (int64_t i = 0; i < array.size(); ++i) {
    const int64_t output = i / taps / shape[1];
    const int64_t input = i / taps % shape[1];
    const bool is_pruned[] = {!one_in(20),          output % 3 == 1,
                              input % 2 == 1,       output == chosen && input == 1,
                              i % shape.back() > 0, output == chosen && i % taps != taps / 2};
    if (kind <= kOneFilter && is_pruned[kind]) array.mutable_values<float>()[i] = 0;
  }
  return array;
}

Array Draw::spoiled(Array array) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  constexpr float kSpoilers[] = {kInfinity, -kInfinity, std::numeric_limits<float>::quiet_NaN()};
  for (int64_t count = one_in(4) ? between(1, 3) : 0; count > 0; --count) {
    const int64_t at = between(0, array.size() - 1);
    array.mutable_values<float>()[at] = kSpoilers[between(0, 2)];
  }
  return array;
}

void sweep(int count, const std::function<void(Draw&)>& check) {
  int seed = 0;
  const char* range = std::getenv("REGRAFT_SWEEP");
  ASSERT_TRUE(!range || std::istringstream(range) >> seed >> count);
  for (; seed < count && !::testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Draw draw(seed);
    EXPECT_NO_THROW(check(draw));
  }
}

::testing::AssertionResult agrees(const Array& actual, const Sums& expected) {
  const auto values = actual.values<float>();
  if (values.size() != expected.values.size()) return ::testing::AssertionFailure() << "it is " << to_string(actual);
  // Winograd's rounding follows the largest terms nearby, so it needs more room where the own ones are few.
  double largest = 0;
  for (const double size : expected.sizes) largest = std::isfinite(size) ? std::max(largest, size) : largest;
  for (size_t i = 0; i < values.size(); ++i) {
    const double wanted = expected.values[i];
    const bool is_same = values[i] == wanted || (std::isnan(values[i]) && std::isnan(wanted));
    const double allowed = std::min(2e-5 * largest, 0.1 * expected.sizes[i]);
    if (!is_same && !(std::isfinite(wanted) && std::abs(values[i] - wanted) <= allowed))
      return ::testing::AssertionFailure() << "element " << i << " is " << values[i] << ", not " << wanted;
  }
  return ::testing::AssertionSuccess();
}

::testing::AssertionResult keeps_ties(const Array& actual, const Sums& expected, int64_t length) {
  const auto values = actual.values<float>();
  std::map<std::pair<double, double>, int64_t> seen;
  for (int64_t i = 0; i < actual.size(); ++i) {
    if (i % length == 0) seen.clear();
    if (!std::isfinite(expected.values[i])) continue;
    const int64_t first = seen.emplace(std::pair(expected.values[i], expected.sizes[i]), i).first->second;
    if (values[first] != values[i]) {
      return ::testing::AssertionFailure() << "elements " << first << " and " << i << " should tie, but differ by "
                                           << values[i] - values[first] << " at " << values[i];
    }
  }
  return ::testing::AssertionSuccess();
}

}  // namespace regraft::test
