#pragma once

#include <cstdint>

#include "array/index_math.h"
#include "backends/cpu/conv/scratch.h"
#include "backends/cpu/epilogue.h"

namespace regraft::cpu {
struct ConvolutionProblem;
}

namespace regraft::cpu::winograd {

inline constexpr int64_t kTaps = 9;
inline constexpr int64_t kPoints = 36;
/// The side of a tile of the result.
inline constexpr int64_t kSide = 4;
/// Channels are transformed in blocks of this many.
inline constexpr int64_t kBlock = 8;

/// A batch of images with their channels last.
struct Images {
  int64_t channels;
  int64_t height;
  int64_t width;

  int64_t pixels() const { return height * width; }
  bool contains(int64_t row, int64_t column) const { return row >= 0 && row < height && column >= 0 && column < width; }
  /// `pixel` counts row by row through one image.
  int64_t offset(int64_t image, int64_t pixel, int64_t channel = 0) const {
    return (image * pixels() + pixel) * channels + channel;
  }
};

/// A problem as a forward convolution: the gradient of the input is one, with the kernels flipped.
struct Geometry {
  explicit Geometry(const ConvolutionProblem& problem);

  /// The pixel of the input that a tap reads for this one of the result, or -1 in the padding.
  int64_t source(int64_t row, int64_t column, int64_t tap) const {
    row += tap / 3 - top;
    column += tap % 3 - left;
    return in.contains(row, column) ? row * in.width + column : -1;
  }

  /// Where a weight lies among the plain ones.
  int64_t weight(int64_t output, int64_t input, int64_t tap) const {
    return is_flipped ? (input * out.channels + output) * kTaps + kTaps - 1 - tap
                      : (output * in.channels + input) * kTaps + tap;
  }

  int64_t weight_count() const { return in.channels * out.channels * kTaps; }
  int64_t tile_count() const { return batch * tile_rows * tile_columns; }

  bool is_flipped;
  int64_t batch;
  Images in;
  Images out;
  int64_t top;
  int64_t left;
  /// Of one image.
  int64_t tile_rows;
  int64_t tile_columns;
};

struct Operands {
  const float* x;
  /// Plain.
  const float* weights;
  EpilogueArgs epilogue;
  float* y;
};

/// Which results of a tile come from Winograd's algorithm. The masks have a bit for each pixel, row by row.
struct TilePlan {
  /// The pixels inside the image whose windows occur only once in it.
  uint16_t unique;
  /// The first of each set of pixels with equal windows. They get the direct sum, and the others a copy of it.
  uint16_t leaders;
  /// From this channel on, the unique pixels get the direct sum too.
  int32_t direct_from;
};

}  // namespace regraft::cpu::winograd
