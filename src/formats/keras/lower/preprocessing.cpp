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
  if (n.xs().size() > 1) unsupported("only images can be augmented, and no labels or boxes");
  return identity(floats(n));
}

/// Outside training, early releases fit the images to the size, and later ones leave them alone.
Tensor random_crop(const Call& n) {
  const Tensor images = augmentation(n);
  if (n.version() >= Version{3, 8}) return images;
  if (n.version() >= Version{3, 6}) unsupported("this release crops unlike any other; save the model from a later one");
  return in_channels_last(n, with_rank(images, 4), [&](Tensor x) {
    return resize_by_name(n, crop_to_proportions(n, x), target_size(n), "bilinear", false);
  });
}

constexpr int64_t kLevels = 256;

/// Applies a function of pixels from 0 to 255 to those of the layer's own range.
Tensor as_bytes(const Call& n, Tensor images, const std::function<Tensor(Tensor)>& function) {
  const std::vector<double> range = n.array("value_range").to_doubles();
  if (range.size() != 2) fail("the option 'value_range' must be two numbers");
  if (range == std::vector<double>{0, kLevels - 1}) return function(images);
  const double span = range[1] - range[0];
  return function((images - range[0]) / span * (kLevels - 1)) / (kLevels - 1) * span + range[0];
}

/// Keras takes the extremes over these axes in either data format. What has no contrast stays as it is.
Tensor auto_contrast(const Call& n) {
  return as_bytes(n, with_rank(floats(n), 4), [](Tensor images) {
    const Tensor low = min(images, {1, 2}, keep_dims);
    const Tensor span = max(images, {1, 2}, keep_dims) - low;
    return where(span > 0, (images - low) * ((kLevels - 1) / where(span > 0, span, 1)), images);
  });
}

/// For [batch, rows of tiles, columns of tiles, channels, pixels], what each level of each tile becomes.
Tensor equalizing_tables(Tensor tiles, double clip_limit) {
  const Tensor area = cast(dim_of(tiles, -1), DType::float32);
  const Tensor bins = full(graph_of(tiles), {dims_between(tiles, 0, 4), kLevels}, 0, DType::float32);
  Tensor counts = put_along_axis(bins, tiles, ones_like(cast(tiles, DType::float32)), -1, Combine::add);
  if (clip_limit > 0) {
    const Tensor kept = minimum(counts, clip_limit * area / kLevels);
    counts = kept + sum(counts - kept, {-1}, keep_dims) / kLevels;
  }
  const Tensor totals = cumsum(counts, -1);
  const Tensor least = slice(totals, {0}, {1}, {-1});
  return clip((totals - least) * (kLevels - 1) / where(equal(area, least), 1, area - least), 0, kLevels - 1);
}

/// Each pixel blends the tables of the four tiles whose centres are nearest.
Tensor equalize_tiles(const Call& n, Tensor images) {
  const Shape grid = n.repeated("tile_grid_size", 2);
  if (grid[0] < 1 || grid[1] < 1) fail("an image cannot have {} tiles", grid);
  const Tensor size = dims_of(images, {1, 2});
  const Tensor tile = truncate_divide(size + Array(grid) - 1, Array(grid));
  const Tensor levels = cast(clip(images, 0, kLevels - 1), DType::int64);
  const Tensor padded = pad(levels, {0, 0, 0, 0}, {0, tile * Array(grid) - size, 0}, PadMode::symmetric);
  const Tensor tiles =
      reshape(padded, {dim_of(images, 0), grid[0], take(tile, 0), grid[1], take(tile, 1), dim_of(images, 3)});
  const Tensor tables =
      flatten(equalizing_tables(merge_axes(transpose(tiles, {0, 1, 3, 5, 2, 4}), 4, 6), n.number("clip_limit")));

  const auto blend = [&](int axis, const std::function<Tensor(Tensor)>& at) {
    const Tensor place =
        cast(iota_along(images, axis + 1), DType::float32) / cast(take(tile, axis), DType::float32) - 0.5;
    const Tensor before = cast(floor(place), DType::int64);
    const Tensor share = place - floor(place);
    return at(maximum(before, 0)) * (1 - share) + at(minimum(before + 1, grid[axis] - 1)) * share;
  };
  return blend(0, [&](Tensor row) {
    return blend(1, [&](Tensor column) {
      const Tensor table =
          ((iota_along(images, 0) * grid[0] + row) * grid[1] + column) * dim_of(images, 3) + iota_along(images, 3);
      return take(tables, table * kLevels + levels);
    });
  });
}

Tensor adaptive_equalization(const Call& n) {
  return in_channels_last(n, with_rank(n.x(), 4), [&](Tensor images) {
    return as(as_bytes(n, as(images, DType::float32), [&](Tensor x) { return equalize_tiles(n, x); }), images.dtype());
  });
}

constexpr std::string_view kAugmentationOptions =
    "training addition_factor all_ops alpha bins bounding_box_format brightness_factor chain_depth contrast_factor "
    "data_format factor fill_mode fill_value height height_factor hue_factor interpolation kernel_size mode num_chains "
    "num_ops offset rng_type saturation_factor scale sigma threshold_factor value_range width width_factor x_factor "
    "y_factor";

constexpr Lowering kPreprocessingLayers[] = {
    {"Rescaling", rescaling, "scale offset", passes_mask_in_keras3},
    {"Normalization", normalization, "axis mean variance invert", passes_mask_in_keras3, adapted_statistics},
    {"Resizing", resizing,
     "training height width interpolation crop_to_aspect_ratio pad_to_aspect_ratio fill_mode fill_value antialias "
     "data_format"},
    {"CenterCrop", center_crop, "training height width data_format"},
    {"AutoContrast", auto_contrast, "training value_range data_format"},
    {"ContrastLimitedAdaptiveHistogramEqualization", adaptive_equalization,
     "training value_range clip_limit tile_grid_size data_format"},
    {"AugMix CutMix Equalization MixUp Mosaic RandAugment RandomBrightness RandomColorDegeneration RandomColorJitter "
     "RandomContrast RandomElasticTransform RandomErasing RandomFlip RandomGaussianBlur RandomGrayscale RandomHeight "
     "RandomHue RandomInvert RandomPerspective RandomPosterization RandomRotation RandomSaturation RandomSharpness "
     "RandomShear RandomTranslation RandomWidth RandomZoom Solarization",
     augmentation, kAugmentationOptions},
    {"RandomCrop", random_crop, kAugmentationOptions},
};

}  // namespace

bool is_augmentation(const Lowering& layer) { return layer.options == kAugmentationOptions; }

Lowerings preprocessing_layers() { return kPreprocessingLayers; }

}  // namespace regraft::keras
