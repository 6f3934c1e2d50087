#pragma once

#include <cstdint>

#include "backends/cpu/conv/winograd/geometry.h"
#include "backends/cpu/epilogue.h"

// The transforms between images and the 36 points at which Winograd's algorithm multiplies. They come from evaluating
// polynomials at 0, +-5/8, +-3/2 and infinity, which loses far less precision than the textbook's 0, +-1 and +-2.
//
// A result is rounded in proportion to the largest of the points that it comes from, and not to its own terms. It is
// "cancelled" if it is so small that it could be all rounding, or if a point is not finite.
namespace regraft::cpu::winograd {

/// Consecutive tiles, numbered row by row through all images.
struct Tiles {
  int64_t first;
  int64_t count;
};

/// For each point, a matrix with a row for each tile and a column for each channel.
struct Spectrum {
  float* data;
  int64_t row_stride;
  int64_t point_stride;

  Spectrum from_row(int64_t row) const { return {data + row * row_stride, row_stride, point_stride}; }
};

/// One element of a result, by the direct sum.
float sum_directly(const Geometry& geometry, const Operands& operands, int64_t image, int64_t row, int64_t column,
                   int64_t output);

struct KernelBlock {
  static constexpr int64_t kSize = 2 * kBlock;

  float taps[kTaps][kSize];
  /// For each kernel, a mask of the taps that are cancelled.
  int32_t cancelled[kSize];
  bool is_finite;
};

/// The matmul for channels that are one vector takes so many tiles at a time, and a spectrum must have room for them.
inline constexpr int64_t kTilesTogether = 12;

struct Transforms {
  /// From the 6x6 windows of the input. Outside the image they hold zeros.
  void (*input)(const Geometry&, const float* x, Tiles, const Spectrum& to);
  /// Stores what the plans ask for. The odd cancelled result gets the direct sum. With more, it changes the plan.
  void (*output)(const Geometry&, Spectrum from, Tiles, TilePlan* plans, const Operands&);
  /// The transpose of `output`.
  void (*output_grad)(const Geometry&, const float* y, Tiles, const Spectrum& to);
  /// From `count` kernels, held as nine rows that lie `tap_stride` apart, to 36 rows. `count` fills whole vectors.
  void (*filter)(const float* taps, int64_t tap_stride, int64_t count, float* points, int64_t point_stride);
  /// The transpose of `filter`. It reads `count` kernels, rounded up to whole vectors.
  KernelBlock (*filter_grad)(const float* points, int64_t point_stride, int64_t count);
  /// Multiplies each point by its weights, in place, if the channels are one vector on both sides. A general matmul
  /// would spend more on starting its tiles than on them.
  void (*multiply_vectors)(const Spectrum&, int64_t tiles, const float* panels, int64_t point_stride);
  /// Applies the epilogue to the sums of the pixel at `offset`, from a channel on at which `output` may stop.
  void (*store_pixel)(const float* sums, int64_t first_channel, Images, int64_t offset, EpilogueArgs, float* y);
};

/// In the best instruction set of this processor.
const Transforms* transforms();

}  // namespace regraft::cpu::winograd
