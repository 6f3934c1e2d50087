#pragma once

#include "ops/builder.h"

// Resampling on a regular grid, in all the conventions of ONNX, TensorFlow and PyTorch.
namespace regraft::ops {

/// (x, sizes), then the scales if there are any, then the region if there is one. A composite.
extern const OpDef resize_op;

std::string to_string(Interpolation method);

/// Where output pixel i lies in the input, with s = output size / input size.
enum class Alignment : uint8_t {
  /// i / s. TensorFlow's default.
  asymmetric,
  /// (i + 0.5) / s - 0.5.
  half_pixel,
  /// As `half_pixel`, but a lone output pixel lies at 0.
  pytorch_half_pixel,
  /// As `half_pixel`, but centred where a scale does not give a whole size.
  half_pixel_symmetric,
  /// (i + 0.5) / s.
  half_pixel_unshifted,
  /// The first and last pixels coincide.
  corners,
  /// The first and last pixels lie on the ends of a region, which may reach outside the input.
  region,
};

/// Which pixel is the nearest. TensorFlow's is `half_up` with aligned corners or half pixels, and else `down`.
enum class Rounding : uint8_t { half_down, half_up, down, up };

struct Resize {
  /// The axes that the other operands describe.
  Axes axes;
  Interpolation method = Interpolation::linear;
  Alignment alignment = Alignment::half_pixel;
  Rounding rounding = Rounding::half_up;
  double cubic_coefficient = -0.75;
  /// Gives pixels outside the input no weight, instead of repeating the edge.
  bool exclude_outside = false;
  /// Widens the filter when shrinking.
  bool antialias = false;
  /// The value of a pixel whose place in the region is outside the input.
  double extrapolation = 0;
  /// Divides by s, as onnxruntime does, instead of multiplying by 1 / s, as TensorFlow and PyTorch do. The two round
  /// differently, which can change the nearest pixel. Scales that are given are always divided by.
  bool divide_by_scale = false;
  /// If not 0, positions are rounded to this many per pixel. TensorFlow's cubic weights come from a table of 1024.
  int64_t positions_per_pixel = 0;
  /// Computes a linear blend as a + (b - a) t, as TensorFlow does, so that a flat region stays exactly flat.
  bool lerps = false;

  bool operator==(const Resize&) const = default;
  Attributes describe() const;
};

/// `scales`, a float for each axis, replaces s. `region` has all the starts and then all the ends, from 0 to 1.
/// Only `x` gets a gradient, and it must be a float unless the method is `nearest`.
Tensor resample(Tensor x, const Sizes& sizes, Resize how, Tensor scales = {}, Tensor region = {});

/// The pixels that contribute to some positions on an axis. Both tensors are floats of shape [taps, positions...].
struct Taps {
  Tensor pixels;
  Tensor weights;
};

/// For linear or cubic interpolation. `stretch`, a scalar of at least 1, widens the filter without normalising it.
/// The weights are differentiable in the positions, from the right at a whole one.
Taps taps_around(Tensor positions, Interpolation method, double cubic_coefficient = -0.75, Tensor stretch = {});
/// The cubics of Mitchell and Netravali, at a distance of up to 2. Keys's has b = 0, and c = -cubic_coefficient.
Tensor cubic_weight(Tensor distance, double b, double c);
/// Makes weights add up to 1 over their taps, unless they add up to 0.
Tensor normalize_taps(Tensor weights);

/// Sums pixels along an axis of `x`, for taps of shape [taps, outputs]. Pixels outside the axis repeat its edge. Taps
/// that are not `used`, if that is given, add nothing even if the pixel or the gradient is NaN.
Tensor filter_axis(Tensor x, int64_t axis, const Taps& taps, Tensor used = {});

}  // namespace regraft::ops
