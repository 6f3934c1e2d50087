// Colour spaces and adjustments. The three channels lie along the last axis, and a hue runs from 0 to 1.
#include "formats/tf/lower/common.h"

namespace regraft::tf {
namespace {

using namespace ops;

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

constexpr Lowering kColour[] = {
    {"RGBToHSV", unary<rgb_to_hsv>},
    {"HSVToRGB", unary<hsv_to_rgb>},
    {"AdjustHue", binary<adjust_hue>},
    {"AdjustSaturation", binary<adjust_saturation>},
    {"AdjustContrastv2", binary<adjust_contrast>},
};

}  // namespace

Lowerings colour_lowerings() { return kColour; }

}  // namespace regraft::tf
