// Layers that move elements.
#include "formats/keras/lower/common.h"

namespace regraft::keras {
namespace {

using namespace ops;

/// A size of -1 is worked out from one sample, so that the batch keeps its own.
Tensor reshape_samples(const Call& n) {
  const Tensor x = n.x();
  const Shape target = n.integers("target_shape");
  Shape known = target;
  std::erase(known, -1);
  const int64_t count = element_count(known);
  std::vector<Operand> sizes{dim_of(x, 0)};
  for (const int64_t size : target)
    sizes.push_back(size < 0 && count > 0 ? Operand(truncate_divide(count_over(x, axis_range(1, x.rank())), count))
                                          : size);
  return reshape(x, Sizes(sizes));
}

Tensor flatten_samples(const Call& n) {
  return flatten_2d(has_channels_first(n) && n.x().rank() > 2 ? moveaxis(n.x(), 1, -1) : n.x(), 1);
}

Tensor permute(const Call& n) {
  Axes order = n.integers("dims");
  order.insert(order.begin(), 0);
  return transpose(n.x(), order);
}

Tensor repeat_vector(const Call& n) { return tile(expand_dims(with_rank(n.x(), 2), {1}), {1, n.integer("n"), 1}); }

/// The option has a pair for each spatial axis. With a `sign` of -1 it crops.
Tensor pad_by(const Call& n, std::string_view option, int64_t sign) {
  const Tensor x = n.x();
  const Axes axes = spatial_axes(n, x);
  const Shape amounts = n.repeated(option, 2 * static_cast<int>(axes.size()));
  const Tensor pairs = sign * constant(n.graph(), Array(amounts).reshaped({std::ssize(axes), 2}));
  return pad_axes(x, axes, take(pairs, 0, 1), take(pairs, 1, 1));
}

Tensor up_sampling(const Call& n) {
  const Tensor x = n.x();
  const Axes axes = spatial_axes(n, x);
  const Tensor sizes = dims_of(x, axes) * Array(n.repeated("size", static_cast<int>(axes.size())));
  const std::string method = n.word("interpolation", "nearest");
  if (method == "nearest")
    return resample(x, sizes, {axes, Interpolation::nearest, Alignment::half_pixel_unshifted, Rounding::down});
  return in_channels_last(n, x, [&](Tensor images) { return resize_by_name(n, images, sizes, method, false); });
}

constexpr Lowering kReshapingLayers[] = {
    {"Reshape", reshape_samples, "target_shape"},
    {"Flatten", flatten_samples, "data_format"},
    {"Permute", permute, "dims"},
    {"RepeatVector", repeat_vector, "n"},
    {"ZeroPadding1D ZeroPadding2D ZeroPadding3D", [](const Call& n) { return pad_by(n, "padding", 1); },
     "padding data_format"},
    {"Cropping1D Cropping2D Cropping3D", [](const Call& n) { return pad_by(n, "cropping", -1); },
     "cropping data_format"},
    {"UpSampling1D UpSampling2D UpSampling3D", up_sampling, "size data_format interpolation"},
};

}  // namespace

Lowerings reshaping_layers() { return kReshapingLayers; }

}  // namespace regraft::keras
