// Resizing, cropping and recolouring images, which are [batch, height, width, channels].

#include "formats/tf/lower/common.h"
#include "formats/tf/lower/derivatives.h"
#include "nn/images.h"
#include "nn/projective.h"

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

Tensor projective_transform(const TfNode& n) {
  using enum Surroundings;
  n.attr<std::string>("interpolation");  // It has no default.
  return project_images(
      n.input(0), n.input(1), n.input(2),
      {n.choice<Interpolation>("interpolation",
                               {{"NEAREST", Interpolation::nearest}, {"BILINEAR", Interpolation::linear}}),
       n.choice<Surroundings>("fill_mode",
                              {{"CONSTANT", constant}, {"REFLECT", reflect}, {"WRAP", wrap}, {"NEAREST", nearest}}),
       n.inputs().size() > 3 ? Operand(to_scalar(n.input(3))) : 0});
}

// Colour spaces and adjustments. A hue runs from 0 to 1.

struct Hsv {
  Tensor hue;
  Tensor saturation;
  Tensor value;
};

Tensors channels_of(Tensor images) {
  merge_dims(images->type().dim(-1), 3, "the number of channels and 3");
  return {take(images, 0, -1), take(images, 1, -1), take(images, 2, -1)};
}

Hsv to_hsv(Tensor images) {
  const Tensors rgb = channels_of(images);
  const Tensor value = max(images, {-1});
  const Tensor range = value - min(images, {-1});
  const auto sixths = [&](int channel) {
    return (rgb[(channel + 1) % 3] - rgb[(channel + 2) % 3]) / where(range > 0, range, 1) + 2 * channel;
  };
  const Tensor hue = where(equal(rgb[0], value), sixths(0), where(equal(rgb[1], value), sixths(1), sixths(2))) / 6;
  return {where(hue < 0, hue + 1, hue), where(value > 0, range / where(value > 0, value, 1), 0), value};
}

Tensor to_rgb(const Hsv& pixel) {
  const auto distance = [&](int sixths) { return abs(6 * pixel.hue - sixths); };
  const auto shaded = [&](Tensor pure) { return (1 + pixel.saturation * (clip(pure, 0, 1) - 1)) * pixel.value; };
  return stack({shaded(distance(3) - 1), shaded(2 - distance(2)), shaded(2 - distance(4))}, -1);
}

Tensor rgb_to_hsv(Tensor images) {
  const Hsv pixel = to_hsv(images);
  return stack({pixel.hue, pixel.saturation, pixel.value}, -1);
}

Tensor hsv_to_rgb(Tensor images) {
  const Tensors channels = channels_of(images);
  return to_rgb({channels[0], channels[1], channels[2]});
}

/// The lowest and the highest channel keep their values, even if they are negative.
Tensor adjust_hue(Tensor images, Tensor turn) {
  const Tensor lowest = min(images, {-1}, keep_dims);
  Hsv pixel = to_hsv(images - lowest);
  pixel.hue = (pixel.hue + cast(turn, images.dtype())) % 1;
  return to_rgb(pixel) + lowest;
}

Tensor adjust_saturation(Tensor images, Tensor factor) {
  Hsv pixel = to_hsv(images);
  pixel.saturation = clip(pixel.saturation * cast(factor, images.dtype()), 0, 1);
  return to_rgb(pixel);
}

Tensor adjust_contrast(Tensor images, Tensor factor) {
  const Tensor grey = mean(images, {-3, -2}, keep_dims);
  return (images - grey) * cast(factor, images.dtype()) + grey;
}

constexpr Lowering kImageOps[] = {
    {"ResizeNearestNeighbor", resize_by<Interpolation::nearest>},
    {"ResizeBilinear", resize_by<Interpolation::linear>},
    {"ResizeBicubic", resize_by<Interpolation::cubic>},
    {"ResizeNearestNeighborGrad", resize_grad<Interpolation::nearest>},
    {"ResizeBilinearGrad", resize_grad<Interpolation::linear>, {0}},
    {"ResizeBicubicGrad", resize_grad<Interpolation::cubic>, {0}},
    {"ResizeArea", [](const TfNode& n) { return resize_area(n.input(0), n.input(1), n.attr("align_corners", false)); }},
    {"ScaleAndTranslate", [](const TfNode& n) { return scale_to(n, n.input(0), n.input(1)); }, {0}},
    {"ScaleAndTranslateGrad", scale_and_translate_grad, {0}},
    {"CropAndResize",
     [](const TfNode& n) { return crop(n, n.input(0), n.input(1), n.input(2), n.input(3)); },
     kAllInputs,
     {},
     ",n_,n"},
    {"CropAndResizeGradImage", crop_grad_image},
    {"CropAndResizeGradBoxes", crop_grad_boxes},
    {"ImageProjectiveTransformV2 ImageProjectiveTransformV3", projective_transform},

    {"RGBToHSV", unary<rgb_to_hsv>},
    {"HSVToRGB", unary<hsv_to_rgb>},
    {"AdjustHue", binary<adjust_hue>},
    {"AdjustSaturation", binary<adjust_saturation>},
    {"AdjustContrastv2", binary<adjust_contrast>},
};

}  // namespace

Lowerings image_lowerings() { return kImageOps; }

}  // namespace regraft::tf
