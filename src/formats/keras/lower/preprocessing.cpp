// The preprocessing layers that work on numbers.
#include "formats/keras/lower/common.h"

namespace regraft::keras {
namespace {

using namespace ops;

/// These layers convert integers too.
Tensor floats(const Call& n) { return n.to_compute_dtype(to_float(n.x())); }

Tensor rescaling(const Call& n) {
  const Tensor y = floats(n) * n.array("scale");
  return n.has("offset") ? y + n.array("offset") : y;
}

Tensor normalization(const Call& n) {
  const Tensor x = floats(n);
  const Axes axes = normalize_axes(n.integers("axis", Shape{}), x.rank());
  const auto statistic = [&](std::string_view name) {
    const Tensor given = n.has(name) ? to_tensor(n.graph(), n.array(name), x.dtype()) : n.weight(name);
    return along_axes(given.rank() > std::ssize(axes) ? given : broadcast_to(given, dims_of(x, axes)), axes, x);
  };
  const Tensor deviation = maximum(sqrt(statistic("variance")), 1e-7);
  return n.flag("invert") ? statistic("mean") + x * deviation : (x - statistic("mean")) / deviation;
}

Weights adapted_statistics(const Config& config) {
  return config.has("mean") ? Weights{} : Weights{{"mean", "", false}, {"variance", "", false}, {"count", "", false}};
}

Shape target_size(const Call& n) {
  Shape size{n.integer("height"), n.integer("width")};
  if (size[0] < 1 || size[1] < 1) fail("an image cannot have the size {}", size);
  return size;
}

/// The height that the images' width calls for, and the width that their height does, in the target's proportions.
Tensor proportional_size(const Call& n, Tensor images) {
  const Shape target = target_size(n);
  return truncate_divide(dims_of(images, {2, 1}) * Array(target), Array(Shape{target[1], target[0]}));
}

Tensor crop_centre(Tensor images, Tensor size) {
  const Tensor start = truncate_divide(dims_of(images, {1, 2}) - size, 2);
  return slice(images, start, start + size, {1, 2});
}

Tensor crop_to_proportions(const Call& n, Tensor images) {
  return crop_centre(images, maximum(minimum(dims_of(images, {1, 2}), proportional_size(n, images)), 1));
}

Tensor pad_to_proportions(const Call& n, Tensor images) {
  if (n.word("fill_mode", "constant") != "constant") unsupported("only the fill mode 'constant' is supported");
  const Tensor margin = truncate_divide(maximum(proportional_size(n, images) - dims_of(images, {1, 2}), 0), 2);
  return pad(images, {0, margin, 0}, {0, margin, 0}, PadMode::constant, n.number("fill_value", 0));
}

Tensor resizing(const Call& n) {
  return in_channels_last(n, with_rank(floats(n), 4), [&](Tensor images) {
    if (n.flag("crop_to_aspect_ratio")) images = crop_to_proportions(n, images);
    if (n.flag("pad_to_aspect_ratio")) images = pad_to_proportions(n, images);
    return resize_by_name(n, images, target_size(n), n.word("interpolation", "bilinear"), n.flag("antialias"));
  });
}

/// An image that is too small is enlarged.
Tensor center_crop(const Call& n) {
  const Tensor size = to_vector(n.graph(), target_size(n));
  return in_channels_last(n, with_rank(floats(n), 4), [&](Tensor images) {
    const auto cropped = [&] { return Tensors{crop_centre(images, size)}; };
    const auto enlarged = [&] {
      return Tensors{resize_by_name(n, crop_to_proportions(n, images), size, "bilinear", false)};
    };
    return cond(all(dims_of(images, {1, 2}) >= size), cropped, enlarged)[0];
  });
}

Tensor augmentation(const Call& n) {
  if (n.is_training()) unsupported("random augmentation is not supported in training mode; bypass the node");
  return identity(floats(n));
}

constexpr Lowering kPreprocessingLayers[] = {
    {"Rescaling", rescaling, "scale offset", passes_mask_in_keras3},
    {"Normalization", normalization, "axis mean variance invert", passes_mask_in_keras3, adapted_statistics},
    {"Resizing", resizing,
     "training height width interpolation crop_to_aspect_ratio pad_to_aspect_ratio fill_mode fill_value antialias "
     "data_format"},
    {"CenterCrop", center_crop, "training height width data_format"},
    {"RandomBrightness RandomContrast RandomFlip RandomRotation RandomTranslation RandomZoom", augmentation,
     "training factor height_factor width_factor value_range mode fill_mode fill_value interpolation data_format "
     "rng_type"},
};

}  // namespace

Lowerings preprocessing_layers() { return kPreprocessingLayers; }

}  // namespace regraft::keras
