#include "nn/images.h"

#include <numbers>

#include "nn/resize.h"
#include "ops/operands.h"
#include "ops/shape.h"

namespace regraft::ops {
namespace {

Tensor float_images(Tensor images) { return as(with_rank(images, 4, "the images"), DType::float32); }

/// 0, 1, ... as floats: one row of `count`, or one column of it.
Tensor row_of_numbers(Tensor count) { return cast(iota(cast(count, DType::int64)), DType::float32); }
Tensor column_of_numbers(Tensor count) { return expand_dims(row_of_numbers(count), {1}); }

Tensor lanczos(Tensor x, int radius) {
  const Tensor angle = std::numbers::pi * x;
  return where(x > radius, 0, where(x <= 1e-3, 1, radius * sin(angle) * sin(angle / radius) / square(angle)));
}

/// Its radius, and the weight at a distance.
std::pair<double, std::function<Tensor(Tensor)>> filter_named(const std::string& name) {
  if (name == "lanczos1" || name == "lanczos3" || name == "lanczos5")
    return {name.back() - '0', [radius = name.back() - '0'](Tensor x) { return lanczos(x, radius); }};
  if (name == "gaussian") return {1.5, [](Tensor x) { return where(x < 1.5, exp(-2 * square(x)), 0); }};
  if (name == "box") return {1, [](Tensor x) { return 0.5 * (1 + sign(0.5 - x)); }};
  if (name == "triangle") return {1, [](Tensor x) { return relu(1 - x); }};
  if (name == "keyscubic") return {2, [](Tensor x) { return where(x < 2, cubic_weight(x, 0, 0.5), 0); }};
  if (name == "mitchellcubic") return {2, [](Tensor x) { return where(x < 2, cubic_weight(x, 1.0 / 3, 1.0 / 3), 0); }};
  unsupported("the kernel {} is not supported", quote(name));
}

}  // namespace

Tensor resize_images(Tensor images, Tensor size, Interpolation method, bool align_corners, bool half_pixel) {
  if (align_corners && half_pixel) fail("`align_corners` and `half_pixel_centers` exclude each other");
  const bool is_nearest = method == Interpolation::nearest;
  Resize how{{1, 2}, method, align_corners ? Alignment::corners : Alignment::asymmetric};
  if (half_pixel) how.alignment = is_nearest ? Alignment::half_pixel_unshifted : Alignment::half_pixel;
  how.rounding = align_corners ? Rounding::half_up : Rounding::down;
  how.lerps = method == Interpolation::linear;
  if (method == Interpolation::cubic) {
    how.cubic_coefficient = half_pixel ? -0.5 : -0.75;
    how.exclude_outside = half_pixel;
    how.positions_per_pixel = 1024;
  }
  return resample(is_nearest ? with_rank(images, 4, "the images") : float_images(images), size, how);
}

Tensor resize_area(Tensor images, Tensor size, bool align_corners) {
  images = float_images(images);
  for (const int axis : {1, 2}) {
    const Tensor inputs = cast(dim_of(images, axis), DType::float32);
    const Tensor outputs = cast(take(size, axis - 1), DType::float32);
    const Tensor step = where((outputs > 1) & align_corners, (inputs - 1) / (outputs - 1), inputs / outputs);
    const Tensor output = row_of_numbers(take(size, axis - 1));
    const Tensor pixels = floor(output * step) + column_of_numbers(ceil(step) + 1);
    const Tensor weights = relu(minimum((output + 1) * step, pixels + 1) - maximum(output * step, pixels)) / step;
    images = filter_axis(images, axis, {pixels, weights}, ~equal(weights, 0));
  }
  return images;
}

Tensor scale_and_translate(Tensor images, Tensor size, Tensor scales, Tensor translations, const std::string& filter,
                           bool antialias) {
  const auto [radius, weight_at] = filter_named(filter);
  images = float_images(images);
  for (const int axis : {1, 2}) {
    const Tensor inputs = cast(dim_of(images, axis), DType::float32);
    const Tensor step = 1 / take(stop_gradient(scales), axis - 1);
    const Tensor centre =
        (row_of_numbers(take(size, axis - 1)) + 0.5) * step - step * take(stop_gradient(translations), axis - 1);
    const Tensor stretch = antialias ? maximum(step, 1) : to_tensor(graph_of(images), 1, DType::float32);
    const Tensor reach = radius * stretch;
    const Tensor pixels =
        clip(ceil(centre - reach - 0.5), 0, inputs - 1) + column_of_numbers(minimum(2 * ceil(reach) + 1, inputs));
    const Tensor used = (pixels <= clip(centre + reach - 0.5, 0, inputs - 1)) & (centre >= 0) & (centre <= inputs);
    const Tensor weights = where(used, weight_at(abs((pixels + 0.5 - centre) * (1 / stretch))), 0);
    images = filter_axis(images, axis, {pixels, normalize_taps(weights)}, used);
  }
  return images;
}

Tensor crop_and_resize(Tensor images, Tensor boxes, Tensor image_of_box, Tensor size, bool is_nearest, double fill) {
  images = float_images(images);
  merge_dims(with_rank(boxes, 2, "the boxes")->type().dim(1), 4, "the number of a box's coordinates and 4");
  // These broadcast to [box, row, column].
  Tensors positions;
  Tensors inside;
  for (const int slot : {0, 1}) {
    const Tensor last = cast(dim_of(images, 1 + slot) - 1, DType::float32);
    const Tensor count = take(size, slot);
    const Tensor start = expand_dims(take(boxes, slot, 1), {1, 2});
    const Tensor end = expand_dims(take(boxes, slot + 2, 1), {1, 2});
    const Tensor step = (end - start) * last / maximum(count - 1, 1);
    const Tensor unclipped =
        where(count > 1, start * last + align_with_axis(iota(count), 1 + slot, 3) * step, 0.5 * (start + end) * last);
    positions.push_back(where(inside.emplace_back((unclipped >= 0) & (unclipped <= last)), unclipped, 0));
  }
  const Tensor first_line = expand_dims(checked_indices(image_of_box), {1, 2}) * dim_of(images, 1);
  const auto blend = [&](Tensor position, const auto& at) {
    if (is_nearest) return at(cast(floor(position + 0.5), DType::int64));
    const Tensor low = at(cast(floor(position), DType::int64));
    return low + (at(cast(ceil(position), DType::int64)) - low) * expand_dims(position - floor(position), {3});
  };
  const Tensor crops = blend(positions[0], [&](Tensor row) {
    return blend(positions[1], [&](Tensor column) {
      return take(merge_axes(images, 0, 3), (first_line + row) * dim_of(images, 2) + column);
    });
  });
  return where(expand_dims(inside[0] & inside[1], {3}), crops, fill);
}

}  // namespace regraft::ops
