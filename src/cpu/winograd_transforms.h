#pragma once

#include <cstdint>

#include "cpu/finish.h"

// The transforms between images and the 36 points at which Winograd's algorithm multiplies. They come from evaluating
// polynomials at 0, +-5/8, +-3/2 and infinity, which loses far less precision than the textbook's 0, +-1 and +-2.
namespace regraft::cpu::winograd {

inline constexpr int64_t kPoints = 36;
/// The side of a tile of the result.
inline constexpr int64_t kSide = 4;
/// Channels are transformed in blocks of this many, which lie together in memory.
inline constexpr int64_t kBlock = 8;

/// Where a batch of images lies, in floats.
struct Images {
  int64_t channels;
  int64_t height;
  int64_t width;
  int64_t pixel_stride;
  int64_t block_stride;
};

/// Consecutive tiles, numbered row by row through all images.
struct Tiles {
  int64_t first;
  int64_t count;
  /// Of one image.
  int64_t rows;
  int64_t columns;
};

/// For each point, a matrix with a row for each tile and a column for each channel.
struct Spectrum {
  float* data;
  int64_t row_stride;
  int64_t point_stride;

  Spectrum from_row(int64_t row) const { return {data + row * row_stride, row_stride, point_stride}; }
};

/// From the 6x6 windows that start `top` and `left` before each tile. Outside the image they hold zeros.
void transform_windows(const float* x, const Images& images, const Tiles& tiles, int64_t top, int64_t left,
                       const Spectrum& to);
/// The transpose of `restore_tiles`.
void transform_tiles(const float* y, const Images& images, const Tiles& tiles, const Spectrum& to);
void restore_tiles(const Spectrum& from, const Images& images, const Tiles& tiles, const Finish& finish, float* y);

/// From `count` kernels, held as nine rows that lie `tap_stride` apart, to 36 rows. `count` fills whole vectors.
void transform_kernels(const float* taps, int64_t tap_stride, int64_t count, float* points, int64_t point_stride);
/// Its transpose.
void restore_kernels(const float* points, int64_t point_stride, int64_t count, float* taps, int64_t tap_stride);

}  // namespace regraft::cpu::winograd
