#pragma once

#include <array>

#include "ops/builder.h"

// The ops of object detectors.
namespace regraft::ops {

/// The extents of boxes on both axes of an image.
struct Boxes {
  /// The last axis holds any two opposite corners, or a centre and then the sizes.
  static Boxes from_corners(Tensor boxes);
  static Boxes from_centres(Tensor boxes);

  Tensor area() const;
  Tensor area_shared_with(const Boxes& other) const;

  std::array<Tensor, 2> low;
  std::array<Tensor, 2> high;
};

struct Suppression {
  /// How many boxes a group may keep, as an int64 scalar.
  Tensor limit;
  /// Of intersection over union.
  Operand max_overlap;
  /// Scores must lie above it, if there is one.
  Tensor min_score = {};
  /// Where this is above 0, an overlap lowers a score by a Gaussian instead of ruling its box out.
  Tensor soft_sigma = {};
};

/// Both are [groups..., limit], best first. Past the last box of a group they hold -1 and minus infinity.
struct Selection {
  Tensor indices;
  Tensor scores;
};

/// `scores` is [groups..., boxes], and the boxes broadcast to that. Each iteration takes the best box of every group.
Selection non_max_suppression(const Boxes& boxes, Tensor scores, const Suppression& how);

struct RoiAlign {
  Shape size;
  /// Samples along each side of a bin, or 0 for about one to a pixel.
  int64_t sampling_ratio;
  bool averages;
  bool half_pixel;
};

/// [regions, channels, height, width]. A box is left, top, right and bottom in pixels, of the image that `images` says.
Tensor roi_align(Tensor x, Tensor boxes, Tensor images, const RoiAlign& how);
/// A region is the number of its image, and then a box that `scale` turns into pixels.
Tensor roi_max_pool(Tensor x, Tensor regions, const Shape& size, double scale);

}  // namespace regraft::ops
