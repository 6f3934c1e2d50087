#include <algorithm>
#include <cmath>

#include "formats/onnx/lower/table.h"
#include "nn/all.h"

namespace regraft::onnx {
namespace {

using namespace ops;

/// Opset 11 has an empty tensor where later ones omit the input.
Tensor unless_empty(Tensor x) { return x && x->type().element_count() != 0 ? x : Tensor(); }

Tensor scaled_sizes(Tensor x, const Axes& axes, Tensor scales) {
  if (scales.rank() != 1 || !compatible(scales->type().dim(0), axes.size())) {
    fail("expected {} scales, got {}", axes.size(), scales);
  }
  const std::vector<double> known =
      scales->known() ? scales->known().to_doubles() : std::vector<double>(axes.size(), NAN);
  std::vector<Operand> sizes;
  for (size_t i = 0; i < axes.size(); ++i) {
    if (known[i] <= 0) fail("the scales must be positive, but one is {}", known[i]);
    const Tensor size = dim_of(x, axes[i]);
    // A whole factor keeps the size symbolic.
    const bool is_whole = known[i] == std::floor(known[i]) && known[i] <= INT32_MAX;
    sizes.emplace_back(is_whole ? size * static_cast<int64_t>(known[i])
                                : cast(cast(size, scales.dtype()) * take(scales, i), DType::int64));
  }
  return to_vector(graph_of(x), Sizes(sizes));
}

/// Integers are interpolated as floats, and rounded.
Tensor resample_numbers(Tensor x, Tensor sizes, const Resize& how, Tensor scales, Tensor region = {}) {
  if (is_float(x.dtype()) || how.method == Interpolation::nearest) return resample(x, sizes, how, scales, region);
  return cast(
      round(resample(cast(x, size_of(x.dtype()) < 4 ? DType::float32 : DType::float64), sizes, how, scales, region)),
      x.dtype());
}

/// Upsample, and Resize in opset 10.
Tensor scale_asymmetrically(const OnnxNode& n, Tensor scales) {
  const Tensor x = n.input(0);
  Resize how{.axes = axis_range(0, x.rank()), .alignment = Alignment::asymmetric, .rounding = Rounding::down};
  how.method = n.choice<Interpolation>(
      "mode",
      {{"nearest", Interpolation::nearest}, {"linear", Interpolation::linear}, {"bilinear", Interpolation::linear}});
  const auto apply = [&](Tensor image, Tensor factors) {
    return resample_numbers(image, scaled_sizes(image, how.axes, factors), how, factors);
  };
  const Array shrinks = any(scales < 1)->known();
  if (how.method != Interpolation::nearest || (shrinks && !shrinks.values<bool>()[0])) return apply(x, scales);
  // The standard does not say which pixel is the nearest. onnxruntime rounds up on an axis that shrinks.
  const Tensor enlarged = apply(x, maximum(scales, 1));
  how.rounding = Rounding::up;
  return apply(enlarged, minimum(scales, 1));
}

Tensor scale_by_list(const OnnxNode& n, const std::vector<double>& scales) {
  return scale_asymmetrically(n, to_tensor(n.graph(), Array(scales), DType::float32));
}

Tensor upsample_v1(const OnnxNode& n) {
  return scale_by_list(n, {1, 1, n.attr<double>("height_scale"), n.attr<double>("width_scale")});
}

Resize resize_of(const OnnxNode& n) {
  return {
      .axes = n.has("axes") ? n.integers("axes") : axis_range(0, n.input(0).rank()),
      .method = n.choice<Interpolation>(
          "mode",
          {{"nearest", Interpolation::nearest}, {"linear", Interpolation::linear}, {"cubic", Interpolation::cubic}}),
      .alignment = n.choice<Alignment>("coordinate_transformation_mode",
                                       {{"half_pixel", Alignment::half_pixel},
                                        {"half_pixel_symmetric", Alignment::half_pixel_symmetric},
                                        {"pytorch_half_pixel", Alignment::pytorch_half_pixel},
                                        {"align_corners", Alignment::corners},
                                        {"asymmetric", Alignment::asymmetric},
                                        {"tf_half_pixel_for_nn", Alignment::half_pixel_unshifted},
                                        {"tf_crop_and_resize", Alignment::region}}),
      .rounding = n.choice<Rounding>("nearest_mode", {{"round_prefer_floor", Rounding::half_down},
                                                      {"round_prefer_ceil", Rounding::half_up},
                                                      {"floor", Rounding::down},
                                                      {"ceil", Rounding::up}}),
      .cubic_coefficient = n.attr("cubic_coeff_a", -0.75f),
      .exclude_outside = n.flag("exclude_outside"),
      .antialias = n.flag("antialias"),
      .extrapolation = n.attr("extrapolation_value", 0.0f),
      .divide_by_scale = true,
  };
}

enum class Aspect : uint8_t { stretch, not_larger, not_smaller };

Tensor resize_v11(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const Resize how = resize_of(n);
  const auto aspect = n.choice<Aspect>(
      "keep_aspect_ratio_policy",
      {{"stretch", Aspect::stretch}, {"not_larger", Aspect::not_larger}, {"not_smaller", Aspect::not_smaller}});
  Tensor scales = unless_empty(n.optional_input(2));
  Tensor sizes = unless_empty(n.optional_input(3));
  if (!scales == !sizes) fail("exactly one of 'scales' and 'sizes' must be given");
  if (scales) {
    sizes = scaled_sizes(x, how.axes, scales);
  } else if (aspect != Aspect::stretch) {
    const Tensor old_sizes = cast(dims_of(x, how.axes), DType::float32);
    const Tensor ratios = sizes / old_sizes;
    scales = broadcast_to(aspect == Aspect::not_larger ? min(ratios) : max(ratios), shape_of(ratios));
    sizes = cast(scales * old_sizes + 0.5, DType::int64);
  }
  return resample_numbers(x, sizes, how, scales, unless_empty(n.optional_input(1)));
}

Tensor lower_grid_sample(const OnnxNode& n) {
  const GridSampling how{
      n.choice<Interpolation>("mode", {{"linear", Interpolation::linear},
                                       {"nearest", Interpolation::nearest},
                                       {"cubic", Interpolation::cubic},
                                       {"bilinear", Interpolation::linear},
                                       {"bicubic", Interpolation::cubic}}),
      n.choice<Outside>("padding_mode",
                        {{"zeros", Outside::zeros}, {"border", Outside::border}, {"reflection", Outside::reflection}}),
      n.flag("align_corners")};
  return as(grid_sample(n.input(0), n.input(1), how.method, how.outside, how.align_corners), n.input(0).dtype());
}

Tensor lower_affine_grid(const OnnxNode& n) { return affine_grid(n.input(0), n.input(1), n.flag("align_corners")); }

constexpr Lowering kResamplingOps[] = {
    {"Upsample", 1, upsample_v1},
    {"Upsample", 7, [](const OnnxNode& n) { return scale_by_list(n, n.attr<std::vector<double>>("scales")); }},
    {"Upsample", 9, [](const OnnxNode& n) { return scale_asymmetrically(n, n.input(1)); }, {0}},
    {"Resize", 10, [](const OnnxNode& n) { return scale_asymmetrically(n, n.input(1)); }, {0}},
    {"Resize", 11, resize_v11, {0}},
    {"GridSample", 16, lower_grid_sample},
    {"AffineGrid", 20, lower_affine_grid, {0}},
};

}  // namespace

Lowerings resampling_lowerings() { return kResamplingOps; }

}  // namespace regraft::onnx
