// Pooling: by a sliding window, over everything, or to a given size.
#include <cmath>

#include "formats/keras/lower/common.h"

namespace regraft::keras {
namespace {

using namespace ops;

template <Tensor (*Pool)(Tensor, const Pooling&)>
Tensor pool(const Call& n) {
  const Shape kernel = n.repeated("pool_size", static_cast<int>(spatial_axes(n, n.x()).size()));
  Window window = window_of(n, kernel);
  if (!n.has("strides")) window.strides = kernel;
  return from_channels_first(n, Pool(to_channels_first(n, n.x()), {kernel, window}));
}

Tensor global_max(const Call& n) { return max(n.x(), spatial_axes(n, n.x()), n.flag("keepdims")); }

Tensor global_average(const Call& n) {
  const Tensor x = n.x();
  const Axes axes = spatial_axes(n, x);
  const bool keep = n.flag("keepdims");
  if (!n.mask()) return mean(x, axes, keep);
  // To Keras 2, a mask of numbers weighs the steps.
  const Tensor mask = expand_dims(n.is_keras2() ? n.tensor("mask") : n.mask(), {has_channels_first(n) ? 1 : 2});
  const Tensor weights = cast(mask, x.dtype());
  return sum(mask.dtype() == DType::boolean ? where(mask, x, 0) : x * weights, axes, keep) / sum(weights, axes, keep);
}

/// One axis after the other. `reduce` is given the values, and which of them belong to each result.
Tensor pool_to_size(const Call& n, Tensor (*reduce)(Tensor, Tensor)) {
  Tensor x = n.x();
  const Axes axes = spatial_axes(n, x);
  const Shape sizes = n.repeated("output_size", static_cast<int>(axes.size()));
  for (size_t i = 0; i < axes.size(); ++i) {
    const Tensor length = dim_of(x, axes[i]);
    const Tensor cell = iota(length);
    const Tensor window = expand_dims(iota(to_indices(n.graph(), sizes[i])), {1});
    const Tensor overlaps = ((cell + 1) * sizes[i] > window * length) & (cell * sizes[i] < (window + 1) * length);
    x = moveaxis(reduce(moveaxis(x, axes[i], -1), overlaps), -1, axes[i]);
  }
  return x;
}

Tensor mean_within(Tensor x, Tensor windows) {
  return sum(where(windows, expand_dims(x, {-2}), 0), {-1}) / sum(cast(windows, x.dtype()), {1});
}

Tensor max_within(Tensor x, Tensor windows) { return max(where(windows, expand_dims(x, {-2}), -INFINITY), {-1}); }

constexpr std::string_view kSliding = "pool_size strides padding data_format";

constexpr Lowering kPoolingLayers[] = {
    {"MaxPooling1D MaxPooling2D MaxPooling3D", pool<pool_max>, kSliding},
    {"AveragePooling1D AveragePooling2D AveragePooling3D", pool<pool_average>, kSliding},
    {"GlobalMaxPooling1D GlobalMaxPooling2D GlobalMaxPooling3D", global_max, "data_format keepdims"},
    {"GlobalAveragePooling1D", global_average, "mask data_format keepdims", reads_mask},
    {"GlobalAveragePooling2D GlobalAveragePooling3D", global_average, "data_format keepdims"},
    {"AdaptiveMaxPooling1D AdaptiveMaxPooling2D AdaptiveMaxPooling3D",
     [](const Call& n) { return pool_to_size(n, max_within); }, "output_size data_format"},
    {"AdaptiveAveragePooling1D AdaptiveAveragePooling2D AdaptiveAveragePooling3D",
     [](const Call& n) { return pool_to_size(n, mean_within); }, "output_size data_format"},
};

}  // namespace

Lowerings pooling_layers() { return kPoolingLayers; }

}  // namespace regraft::keras
