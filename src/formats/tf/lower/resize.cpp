// Resizing and cropping images, which are [batch, height, width, channels].

#include "formats/tf/lower/common.h"
#include "formats/tf/lower/derivatives.h"
#include "nn/images.h"

namespace regraft::tf {
namespace {

using namespace ops;

Tensor interpolate(const TfNode& n, Tensor images, Tensor size, Interpolation method) {
  return resize_images(images, size, method, n.attr("align_corners", false), n.attr("half_pixel_centers", false));
}

template <Interpolation Method>
Tensor resize_by(const TfNode& n) {
  return interpolate(n, n.input(0), n.input(1), Method);
}

/// The gradient of a resizing, for images of this height and width.
Tensor resize_back(Tensor grad, Tensor size, const std::function<Tensor(Tensor, Tensor)>& resize_to) {
  return pull_back_linear({dim_of(grad, 0), size, dim_of(grad, 3)}, grad, [&](Tensor images) {
    return resize_to(images, dims_of(grad, {1, 2}));
  });
}

template <Interpolation Method>
Tensor resize_grad(const TfNode& n) {
  const Tensor size = Method == Interpolation::nearest ? n.input(1) : dims_of(n.input(1), {1, 2});
  const Tensor grad =
      resize_back(n.input(0), size, [&](Tensor images, Tensor to) { return interpolate(n, images, to, Method); });
  return Method == Interpolation::nearest ? grad : to_tensor(n.graph(), grad, n.input(1).dtype());
}

Tensor scale_to(const TfNode& n, Tensor images, Tensor size) {
  return scale_and_translate(images, size, n.input(2), n.input(3), n.attr("kernel_type", "lanczos3"),
                             n.attr("antialias", true));
}

Tensor scale_and_translate_grad(const TfNode& n) {
  return resize_back(n.input(0), dims_of(n.input(1), {1, 2}),
                     [&](Tensor images, Tensor size) { return scale_to(n, images, size); });
}

Tensor crop(const TfNode& n, Tensor images, Tensor boxes, Tensor image_of_box, Tensor size) {
  const bool is_nearest = n.choice<bool>("method", {{"bilinear", false}, {"nearest", true}});
  return crop_and_resize(images, boxes, image_of_box, size, is_nearest, n.attr("extrapolation_value", 0.0));
}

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
    {"ResizeNearestNeighbor", resize_by<Interpolation::nearest>},
    {"ResizeBilinear", resize_by<Interpolation::linear>},
    {"ResizeBicubic", resize_by<Interpolation::cubic>},
    {"ResizeNearestNeighborGrad", resize_grad<Interpolation::nearest>},
    {"ResizeBilinearGrad", resize_grad<Interpolation::linear>, {0}},
    {"ResizeBicubicGrad", resize_grad<Interpolation::cubic>, {0}},
    {"ResizeArea", [](const TfNode& n) { return resize_area(n.input(0), n.input(1), n.attr("align_corners", false)); }},
    {"ScaleAndTranslate", [](const TfNode& n) { return scale_to(n, n.input(0), n.input(1)); }, {0}},
    {"ScaleAndTranslateGrad", scale_and_translate_grad, {0}},
    {"CropAndResize", [](const TfNode& n) { return crop(n, n.input(0), n.input(1), n.input(2), n.input(3)); }},
    {"CropAndResizeGradImage", crop_grad_image},
    {"CropAndResizeGradBoxes", crop_grad_boxes},
};

}  // namespace

Lowerings resize_lowerings() { return kResizing; }

}  // namespace regraft::tf
