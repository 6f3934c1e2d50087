#pragma once

#include <span>

#include "backends/cpu/conv/implicit/indirect_matmul.h"
#include "backends/cpu/epilogue.h"

// The inner loop of depthwise convolutions. Channels lie last, and never mix. Offsets and steps are in floats.
namespace regraft::cpu {

/// Evenly spaced places in two arrays.
struct Progression {
  int64_t count;
  implicit::Offsets start;
  implicit::Offsets step;
};

/// Pixels of a result that share their factors from b, which are therefore loaded once for several.
struct PixelRun {
  /// In a and in the result.
  Progression pixels;
  /// In a and b. A pixel is the sum over each of these in each of the lines.
  Progression terms;
};

struct DepthwiseSums {
  int64_t channels;
  const float* a;
  const float* b;
  /// In a and b.
  std::span<const implicit::Offsets> lines;
  /// Its operands may be the result's own memory. With an activation, the pixels must lie side by side.
  EpilogueArgs epilogue;
  float* result;
};

void sum_depthwise(const DepthwiseSums& sums, const PixelRun& run);

}  // namespace regraft::cpu
