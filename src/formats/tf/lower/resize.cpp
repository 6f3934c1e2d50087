// Resizing and cropping images, which are [batch, height, width, channels].
#include <numbers>

#include "formats/tf/lower/common.h"
#include "formats/tf/lower/derivatives.h"

namespace regraft::tf {
namespace {

using namespace ops;

constexpr Interpolation kNearest = Interpolation::nearest;
constexpr Interpolation kLinear = Interpolation::linear;
constexpr Interpolation kCubic = Interpolation::cubic;

/// Every op here but nearest-neighbour resizing gives float32, whatever it is given.
Tensor float_images(Tensor images) {
  return to_tensor(graph_of(images), with_rank(images, 4, "the images"), DType::float32);
}

Tensor interpolate(const TfNode& n, Tensor images, Tensor size, Interpolation method) {
  const bool corners = n.attr("align_corners", false);
  const bool centres = n.attr("half_pixel_centers", false);
  if (corners && centres) fail("`align_corners` and `half_pixel_centers` exclude each other");
  Resize how{.axes = {1, 2}, .method = method, .alignment = corners ? Alignment::corners : Alignment::asymmetric};
  if (centres) how.alignment = method == kNearest ? Alignment::half_pixel_unshifted : Alignment::half_pixel;
  how.rounding = corners ? Rounding::half_up : Rounding::down;
  how.lerps = method == kLinear;
  if (method == kCubic) {
    how.cubic_coefficient = centres ? -0.5 : -0.75;
    how.exclude_outside = centres;
    how.positions_per_pixel = 1024;
  }
  return resample(method == kNearest ? with_rank(images, 4, "the images") : float_images(images), size, how);
}

template <Interpolation Method>
Tensor resize_images(const TfNode& n) {
  return interpolate(n, n.input(0), n.input(1), Method);
}

/// The gradient of a resizing, for images of this height and width.
Tensor resize_back(Tensor grad, Tensor size, const std::function<Tensor(Tensor, Tensor)>& resize_to) {
  return pull_back_linear({dim_of(grad, 0), size, dim_of(grad, 3)}, grad, [&](Tensor images) {
    return resize_to(images, dims_of(grad, {1, 2}));
  });
}

template <Interpolation Method>
Tensor resize_images_grad(const TfNode& n) {
  const Tensor size = Method == kNearest ? n.input(1) : dims_of(n.input(1), {1, 2});
  const Tensor grad =
      resize_back(n.input(0), size, [&](Tensor images, Tensor to) { return interpolate(n, images, to, Method); });
  return Method == kNearest ? grad : to_tensor(n.graph(), grad, n.input(1).dtype());
}

/// 0, 1, ... as floats: one row of `count`, or one column of it.
Tensor row_of_numbers(Tensor count) { return cast(iota(cast(count, DType::int64)), DType::float32); }
Tensor column_of_numbers(Tensor count) { return expand_dims(row_of_numbers(count), {1}); }

/// Each input pixel counts by how much of it the output pixel covers. The last one also stands for what lies beyond it.
Tensor resize_area(const TfNode& n) {
  Tensor images = float_images(n.input(0));
  for (const int axis : {1, 2}) {
    const Tensor size = take(n.input(1), axis - 1);
    const Tensor inputs = cast(dim_of(images, axis), DType::float32);
    const Tensor outputs = cast(size, DType::float32);
    const Tensor step =
        where((outputs > 1) & n.attr("align_corners", false), (inputs - 1) / (outputs - 1), inputs / outputs);
    const Tensor output = row_of_numbers(size);
    const Tensor pixels = floor(output * step) + column_of_numbers(ceil(step) + 1);
    const Tensor weights = relu(minimum((output + 1) * step, pixels + 1) - maximum(output * step, pixels)) / step;
    images = filter_axis(images, axis, {pixels, weights}, ~equal(weights, 0));
  }
  return images;
}

Tensor lanczos(Tensor x, int radius) {
  const Tensor angle = std::numbers::pi * x;
  return where(x > radius, 0, where(x <= 1e-3, 1, radius * sin(angle) * sin(angle / radius) / square(angle)));
}

/// The cubics of Mitchell and Netravali.
Tensor cubic(Tensor x, double b, double c) {
  const Tensor near = ((12 - 9 * b - 6 * c) * x + (12 * b + 6 * c - 18)) * square(x) + (6 - 2 * b);
  const Tensor far = (((-b - 6 * c) * x + (6 * b + 30 * c)) * x - (12 * b + 48 * c)) * x + (8 * b + 24 * c);
  return where(x < 1, near, where(x < 2, far, 0)) / 6;
}

struct Filter {
  double radius;
  std::function<Tensor(Tensor distance)> weight;
};

Filter filter_named(const std::string& kernel) {
  if (kernel == "lanczos1" || kernel == "lanczos3" || kernel == "lanczos5") {
    const int radius = kernel.back() - '0';
    return {static_cast<double>(radius), [radius](Tensor x) { return lanczos(x, radius); }};
  }
  if (kernel == "gaussian") return {1.5, [](Tensor x) { return where(x < 1.5, exp(-2 * square(x)), 0); }};
  if (kernel == "box") return {1, [](Tensor x) { return 0.5 * (1 + sign(0.5 - x)); }};
  if (kernel == "triangle") return {1, [](Tensor x) { return relu(1 - x); }};
  if (kernel == "keyscubic") return {2, [](Tensor x) { return cubic(x, 0, 0.5); }};
  if (kernel == "mitchellcubic") return {2, [](Tensor x) { return cubic(x, 1.0 / 3, 1.0 / 3); }};
  unsupported("the kernel {} is not supported", quote(kernel));
}

/// What `tf.image.resize` uses for antialiasing. Inputs 2 and 3 are the scales and the translations.
Tensor scale_and_translate_to(const TfNode& n, Tensor images, Tensor size) {
  const Filter filter = filter_named(n.attr("kernel_type", "lanczos3"));
  images = float_images(images);
  for (const int axis : {1, 2}) {
    const Tensor inputs = cast(dim_of(images, axis), DType::float32);
    const Tensor step = 1 / take(stop_gradient(n.input(2)), axis - 1);
    const Tensor centre =
        (row_of_numbers(take(size, axis - 1)) + 0.5) * step - step * take(stop_gradient(n.input(3)), axis - 1);
    const Tensor stretch = n.attr("antialias", true) ? maximum(step, 1) : to_tensor(n.graph(), 1, DType::float32);
    const Tensor reach = filter.radius * stretch;
    const Tensor pixels =
        clip(ceil(centre - reach - 0.5), 0, inputs - 1) + column_of_numbers(minimum(2 * ceil(reach) + 1, inputs));
    const Tensor used = (pixels <= clip(centre + reach - 0.5, 0, inputs - 1)) & (centre >= 0) & (centre <= inputs);
    const Tensor weights = where(used, filter.weight(abs((pixels + 0.5 - centre) * (1 / stretch))), 0);
    const Tensor total = sum(weights, {0}, keep_dims);
    images = filter_axis(images, axis, {pixels, weights / where(equal(total, 0), 1, total)}, used);
  }
  return images;
}

Tensor scale_and_translate(const TfNode& n) { return scale_and_translate_to(n, n.input(0), n.input(1)); }

Tensor scale_and_translate_grad(const TfNode& n) {
  return resize_back(n.input(0), dims_of(n.input(1), {1, 2}),
                     [&](Tensor images, Tensor size) { return scale_and_translate_to(n, images, size); });
}

/// Where the pixels of each box's crop lie along one axis of the images, shaped to broadcast to [box, row, column].
struct CropAxis {
  CropAxis(Tensor images, Tensor boxes, Tensor size, int slot) {
    const Tensor last = cast(dim_of(images, 1 + slot) - 1, DType::float32);
    const Tensor count = take(size, slot);
    const Tensor start = expand_dims(take(boxes, slot, 1), {1, 2});
    const Tensor end = expand_dims(take(boxes, slot + 2, 1), {1, 2});
    const Tensor step = (end - start) * last / maximum(count - 1, 1);
    const Tensor unclipped =
        where(count > 1, start * last + align_with_axis(iota(count), 1 + slot, 3) * step, 0.5 * (start + end) * last);
    inside = (unclipped >= 0) & (unclipped <= last);
    position = where(inside, unclipped, 0);
  }

  Tensor position;
  Tensor inside;
};

Tensor crop(const TfNode& n, Tensor images, Tensor boxes, Tensor image_of_box, Tensor size) {
  images = float_images(images);
  merge_dims(with_rank(boxes, 2, "the boxes")->type().dim(1), 4, "the number of a box's coordinates and 4");
  const CropAxis y(images, boxes, size, 0);
  const CropAxis x(images, boxes, size, 1);
  const Tensor image = expand_dims(checked_indices(image_of_box), {1, 2});
  const auto read = [&](Tensor row, Tensor column) {
    const Tensor line = image * dim_of(images, 1) + cast(row, DType::int64);
    return take(merge_axes(images, 0, 3), line * dim_of(images, 2) + cast(column, DType::int64));
  };
  const auto blend = [](Tensor position, const auto& at) {
    const Tensor low = at(floor(position));
    return low + (at(ceil(position)) - low) * expand_dims(position - floor(position), {3});
  };

  const std::string method = n.attr("method", "bilinear");
  if (method != "bilinear" && method != "nearest") unsupported("the method {} is not supported", quote(method));
  const Tensor crops =
      method == "nearest" ? read(floor(y.position + 0.5), floor(x.position + 0.5)) : blend(y.position, [&](Tensor row) {
        return blend(x.position, [&](Tensor column) { return read(row, column); });
      });
  return where(expand_dims(y.inside & x.inside, {3}), crops, n.attr("extrapolation_value", 0.0));
}

Tensor crop_and_resize(const TfNode& n) { return crop(n, n.input(0), n.input(1), n.input(2), n.input(3)); }

Tensor crop_grad_image(const TfNode& n) {
  const Tensor grad = pull_back_linear(n.input(3), n.input(0), [&](Tensor images) {
    return crop(n, images, n.input(1), n.input(2), dims_of(n.input(0), {1, 2}));
  });
  return to_tensor(n.graph(), grad, n.dtype("T"));
}

Tensor crop_grad_boxes(const TfNode& n) {
  return pull_back(n.input(2), n.input(0), [&](Tensor boxes) {
    return crop(n, n.input(1), boxes, n.input(3), dims_of(n.input(0), {1, 2}));
  });
}

constexpr Lowering kResizing[] = {
    {"ResizeNearestNeighbor", resize_images<kNearest>},
    {"ResizeBilinear", resize_images<kLinear>},
    {"ResizeBicubic", resize_images<kCubic>},
    {"ResizeNearestNeighborGrad", resize_images_grad<kNearest>},
    {"ResizeBilinearGrad", resize_images_grad<kLinear>, {0}},
    {"ResizeBicubicGrad", resize_images_grad<kCubic>, {0}},
    {"ResizeArea", resize_area},
    {"ScaleAndTranslate", scale_and_translate, {0}},
    {"ScaleAndTranslateGrad", scale_and_translate_grad, {0}},
    {"CropAndResize", crop_and_resize},
    {"CropAndResizeGradImage", crop_grad_image},
    {"CropAndResizeGradBoxes", crop_grad_boxes},
};

}  // namespace

Lowerings resize_lowerings() { return kResizing; }

}  // namespace regraft::tf
