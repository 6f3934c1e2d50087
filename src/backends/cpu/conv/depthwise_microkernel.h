#pragma once

#include <span>
#include <vector>

#include "backends/cpu/conv/epilogue.h"
#include "backends/cpu/matmul/prefetch.h"

// The inner loop of depthwise convolutions. Channels lie last, and never mix. Offsets and steps are in floats.
namespace regraft::cpu {

/// Where the first channel of each factor of a product lies.
struct Term {
  int64_t a;
  int64_t b;
};

using Terms = std::vector<Term>;

/// Evenly spaced pixels of a result that share their factors from b, which are therefore loaded once.
struct PixelRun {
  static constexpr int kLongest = 6;

  /// Of the first pixel.
  Terms terms;
  int64_t offset;
  int count = 1;
  int64_t step = 0;
  int64_t a_step = 0;
};

/// One row of a result. A pixel is the sum over each of `rows` combined with each of its own terms.
struct DepthwiseRow {
  int64_t channels;
  const float* a;
  const float* b;
  std::span<const Term> rows;
  std::span<const PixelRun> runs;
  /// Its operands may be the result's own memory.
  EpilogueArgs epilogue;
  float* result;
  /// What the next row reads and writes that this one does not.
  PrefetchRegion next_a = {};
  PrefetchRegion next_result = {};
};

void depthwise_row(const DepthwiseRow& sums);

}  // namespace regraft::cpu
