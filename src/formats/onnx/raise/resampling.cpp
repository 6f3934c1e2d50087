// Where ONNX's op would not give the same pixels, or onnxruntime has no kernel, these decline and are decomposed.
#include <algorithm>
#include <bit>

#include "formats/onnx/raise/table.h"
#include "nn/resize.h"
#include "nn/sampling.h"
#include "ops/shape.h"

namespace regraft::onnx {
namespace {

using namespace ops;

enum ResizeInput { kImage, kSizes, kScales };

/// The same pixels in words that every opset from 11 has.
Resize in_common_terms(Resize how) {
  if (how.method == Interpolation::nearest && how.alignment == Alignment::half_pixel_unshifted &&
      how.rounding == Rounding::down) {
    how.alignment = Alignment::half_pixel;
    how.rounding = Rounding::half_up;
  }
  return how;
}

/// Dividing by the scale and multiplying by its inverse only round alike for a power of two.
bool picks_the_same_pixels(const CoreNode& n, const Resize& how) {
  if (how.divide_by_scale || n.count() > kScales) return true;
  return how.alignment != Alignment::corners && std::ranges::all_of(how.axes, [&](int64_t axis) {
           const Dim size = n.input(kImage)->type().dim(axis);
           const Dim factor = n.type().dim(axis) / size;
           return factor.is_static() && std::has_single_bit<uint64_t>(factor.size()) &&
                  factor * size == n.type().dim(axis);
         });
}

/// onnxruntime interpolates across the last two axes of an image, or linearly across its middle two or the
/// last three of a volume.
bool has_interpolation_kernel(const CoreNode& n, const Resize& how) {
  const int rank = n.type().rank();
  const auto is_spatial = [&](int64_t axis) {
    return axis >= 2 || n.type().dim(axis) == n.input(kImage)->type().dim(axis);
  };
  const bool is_linear = how.method == Interpolation::linear;
  if (rank == 4 && is_linear && how.axes == Axes{1, 2}) return true;
  return (rank == 4 || (rank == 5 && is_linear)) && std::ranges::all_of(how.axes, is_spatial);
}

/// An entry for each axis: from `given` on those that are resized, and from `others` elsewhere.
Tensor for_all_axes(const Axes& axes, Tensor given, Tensor others) {
  const int64_t rank = others->type().dim(0).size();
  Shape sources = axis_range(0, rank);
  for (int64_t slot = 0; slot < std::ssize(axes); ++slot) sources[axes[slot]] = rank + slot;
  return take(concatenate({others, given}), Array(sources));
}

/// Null unless each size is multiplied by a whole number. onnxruntime has its quickest kernels only for such scales.
Array whole_factors(const CoreNode& n) {
  Shape factors;
  for (int axis = 0; axis < n.type().rank(); ++axis) {
    const Dim size = n.input(kImage)->type().dim(axis);
    const Dim factor = size == 0 ? Dim::unknown() : n.type().dim(axis) / size;
    if (!factor.is_static() || factor == 0 || factor * size != n.type().dim(axis)) return {};
    factors.push_back(factor.size());
  }
  return Array(factors).cast(DType::float32);
}

Tensor raise_resize(const CoreNode& n) {
  constexpr const char* kAlignments[] = {"asymmetric",    "half_pixel", "pytorch_half_pixel", nullptr, nullptr,
                                         "align_corners", nullptr};
  constexpr const char* kRoundings[] = {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"};
  const Resize how = in_common_terms(n.params<Resize>());
  const Tensor x = n.input(kImage);
  const char* alignment = kAlignments[static_cast<int>(how.alignment)];
  const bool is_nearest = how.method == Interpolation::nearest;
  if (n.opset() < 11 || n.dtype() != DType::float32 || !alignment || how.antialias || how.positions_per_pixel != 0)
    return {};
  if (is_nearest ? !picks_the_same_pixels(n, how) : !has_interpolation_kernel(n, how)) return {};

  Tensor scales;
  Tensor sizes;
  if (n.count() > kScales) {
    // ONNX takes either, so the sizes must be those that the scales imply.
    const Tensor given = cast(n.input(kScales), DType::float32);
    if (!given->known()) return {};
    for (size_t slot = 0; slot < how.axes.size(); ++slot) {
      const double scale = given->known().to_doubles()[slot];
      const auto whole = static_cast<int64_t>(std::min<double>(scale, INT32_MAX));
      if (whole != scale || x->type().dim(how.axes[slot]) * whole != n.type().dim(how.axes[slot])) return {};
    }
    scales = for_all_axes(how.axes, given, full(n.graph(), {x.rank()}, 1, DType::float32));
  } else if (const Array factors = whole_factors(n)) {
    scales = constant(n.graph(), factors);
  } else {
    sizes = for_all_axes(how.axes, n.input(kSizes), shape_of(x));
  }
  Attributes attrs{{"mode", to_string(how.method)}, {"coordinate_transformation_mode", std::string(alignment)}};
  if (is_nearest) attrs["nearest_mode"] = std::string(kRoundings[static_cast<int>(how.rounding)]);
  if (how.method == Interpolation::cubic) {
    attrs["cubic_coeff_a"] = how.cubic_coefficient;
    attrs["exclude_outside"] = how.exclude_outside;
  }
  // Before opset 13, an empty tensor stands for an omitted one.
  const Tensor none = n.opset() >= 13 ? Tensor() : constant(n.graph(), Array::zeros(DType::float32, {0}));
  return n.as("Resize", {x, none, scales ? scales : none, sizes}, attrs);
}

Tensor raise_grid_sample(const CoreNode& n) {
  constexpr const char* kOutsides[] = {"zeros", "border", "reflection"};
  const auto [method, outside, align_corners] = n.params<GridSampling>();
  const bool has_kernel = n.dtype() == DType::float32 && n.input(1).dtype() == DType::float32 && n.type().rank() == 4;
  // onnxruntime folds the position of a cubic into the image before it finds the taps, and not each tap.
  if (n.opset() < 16 || !has_kernel || (method == Interpolation::cubic && outside != Outside::zeros)) return {};
  const std::string prefix = n.opset() < 20 && method != Interpolation::nearest ? "bi" : "";
  return n.as("GridSample", n.inputs(),
              {{"mode", prefix + to_string(method)},
               {"padding_mode", std::string(kOutsides[static_cast<int>(outside)])},
               {"align_corners", align_corners}});
}

constexpr Raising kResamplingRaisings[] = {
    {&resize_op, raise_resize, Dtypes::all()},
    {&grid_sample_op, raise_grid_sample, Dtypes::all()},
};

}  // namespace

Raisings resampling_raisings() { return kResamplingRaisings; }

}  // namespace regraft::onnx
