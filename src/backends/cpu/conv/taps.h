#pragma once

#include <vector>

#include "backends/cpu/conv/method.h"

// A convolution as the list of its products. The three directions share it, and differ only in which factor receives
// the sum.
namespace regraft::cpu {

/// One product: positions within an image of x, a kernel and an image of y.
struct Tap {
  int64_t x;
  int64_t weight;
  int64_t y;

  Tap operator+(const Tap& other) const { return {x + other.x, weight + other.weight, y + other.y}; }
};

/// Each tap of an image is the sum of one in `rows` and one in `columns`.
struct Taps {
  explicit Taps(const ConvolutionProblem& problem);

  /// Along all spatial axes but the last.
  std::vector<Tap> rows{{0, 0, 0}};
  std::vector<Tap> columns;
  /// The length of the last axis, and the size of an image.
  Tap width{1, 1, 1};
  Tap image{1, 1, 1};
};

}  // namespace regraft::cpu
