#pragma once

#include <cstdint>

#include "backends/cpu/conv/epilogue.h"
#include "backends/cpu/conv/winograd/geometry.h"

// The transforms between images and the 36 points at which Winograd's algorithm multiplies. They come from evaluating
// polynomials at 0, +-5/8, +-3/2 and infinity, which loses far less precision than the textbook's 0, +-1 and +-2.
//
// A result is rounded in proportion to the largest of the points that it comes from, and not to its own terms. It is
// "in doubt" if it is so small that it could be all rounding, or if a point is not finite.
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

/// From the 6x6 windows of the input. Outside the image they hold zeros.
void transform_windows(const Geometry& geometry, const float* x, Tiles tiles, const Spectrum& to);
/// The transpose of `restore_tiles`.
void transform_tiles(const Geometry& geometry, const float* y, Tiles tiles, const Spectrum& to);

/// Stores what the plans ask for. The odd result in doubt gets the plain sum. Where there are more, it changes the
/// plan.
void restore_tiles(const Geometry& geometry, const Spectrum& from, Tiles tiles, TilePlan* plans,
                   const Operands& operands);
/// Finishes the sums of the pixel at `offset`, from a channel on at which `restore_tiles` may stop.
void store_pixel(const float* sums, int64_t first_channel, const Images& images, int64_t offset,
                 const EpilogueArgs& finish, float* y);

/// From `count` kernels, held as nine rows that lie `tap_stride` apart, to 36 rows. `count` fills whole vectors.
void transform_kernels(const float* taps, int64_t tap_stride, int64_t count, float* points, int64_t point_stride);

struct KernelBlock {
  static constexpr int64_t kSize = 2 * kBlock;

  float taps[kTaps][kSize];
  /// For each kernel, a mask of the taps that are in doubt.
  int32_t doubts[kSize];
  bool is_finite;
};

/// The transpose of `transform_kernels`. It reads `count` kernels, rounded up to whole vectors.
KernelBlock restore_kernels(const float* points, int64_t point_stride, int64_t count);

}  // namespace regraft::cpu::winograd
