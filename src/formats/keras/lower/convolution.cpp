// Convolution and pooling. A kernel's rank says how many spatial axes there are.
#include <algorithm>
#include <cmath>

#include "formats/keras/lower/common.h"

namespace regraft::keras {
namespace {

using namespace ops;

/// Checked against the options that describe it.
Tensor kernel_of(const Call& n, std::string_view name) {
  const Tensor kernel = n.weight(name);
  const Shape sizes = n.repeated("kernel_size", static_cast<int>(kernel_sizes(kernel).size()));
  for (size_t i = 0; i < sizes.size(); ++i) expect_size(kernel, static_cast<int64_t>(i), sizes[i], "kernel_size");
  return kernel;
}

/// Applies a channels-first function, the bias and the activation. Keras 2 allows several batch axes.
Tensor apply(const Call& n, Tensor kernel, const std::function<Tensor(Tensor)>& function) {
  const Tensor x = n.x();
  const int batch_axes = x.rank() - kernel.rank() + 1;
  if (batch_axes < 1) fail("a kernel of {} cannot be applied to {}", kernel->type(), x->type());
  return activate(n, over_batch_axes(x, batch_axes, [&](Tensor images) {
                    const Tensor y = from_channels_first(n, function(to_channels_first(n, images)));
                    const int64_t axis = has_channels_first(n) ? 1 : -1;
                    if (n.has("filters"))
                      merge_dims(y->type().dim(axis), n.integer("filters"), "the numbers of kernels and filters");
                    return n.flag("use_bias", true) ? y + along_axes(n.weight("bias"), {axis}, y) : y;
                  }));
}

Tensor convolution(const Call& n) {
  const Tensor kernel = kernel_of(n, "kernel");
  const Convolution how{window_of(n, kernel_sizes(kernel)), n.integer("groups", 1)};
  return apply(n, kernel, [&](Tensor x) { return apply_kernel(x, kernel, how); });
}

/// A kernel of [sizes..., channels, multiplier] is that of a convolution with a group for each channel.
Tensor convolve_each_channel(const Call& n, Tensor x, Tensor kernel) {
  expect_size(kernel, -1, n.integer("depth_multiplier", 1), "depth_multiplier");
  const int64_t channels = constant_integer(dim_of(kernel, -2), "the number of channels");
  const Shape sizes = kernel_sizes(kernel);
  return apply_kernel(x, reshape(kernel, {Array(sizes), 1, -1}), {window_of(n, sizes), channels});
}

Tensor depthwise(const Call& n) {
  const Tensor kernel = kernel_of(n, "kernel");
  return apply(n, kernel, [&](Tensor x) { return convolve_each_channel(n, x, kernel); });
}

Tensor separable(const Call& n) {
  const Tensor kernel = kernel_of(n, "depthwise_kernel");
  return apply(n, kernel, [&](Tensor x) {
    return apply_kernel(convolve_each_channel(n, x, kernel), n.weight("pointwise_kernel"), {});
  });
}

/// The gradient of the convolution whose kernel this is, so the last axis has the input channels.
Tensor transposed(const Call& n) {
  const Tensor kernel = kernel_of(n, "kernel");
  const Shape sizes = kernel_sizes(kernel);
  const int rank = static_cast<int>(sizes.size());
  const Window window = window_of(n, sizes);
  const bool is_same = window.padding == Padding::same_upper;
  // What the last pixel adds to a size, where each of the others adds a stride.
  Shape last;
  for (int i = 0; i < rank; ++i) {
    const int64_t reach = (sizes[i] - 1) * window.dilations[i] + 1;
    last.push_back(is_same ? window.strides[i] : std::max(reach, window.strides[i]));
    if (n.has("output_padding")) last[i] = (is_same ? reach % 2 : reach) + n.repeated("output_padding", rank)[i];
  }
  return apply(n, kernel, [&](Tensor x) {
    const Tensor shape = (spatial_size(x) - 1) * Array(window.strides) + Array(last);
    return conv_transpose_to(as(x, kernel.dtype()), to_weights(kernel), shape, {window});
  });
}

Weights two_kernels(const Config& config) { return with_bias(config, {{"depthwise_kernel"}, {"pointwise_kernel"}}); }

constexpr std::string_view kConvolutionOptions =
    "filters kernel_size strides padding data_format dilation_rate groups activation use_bias depth_multiplier "
    "output_padding lora_rank lora_alpha";

// Pooling: by a sliding window, over everything, or to a given size.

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

constexpr Lowering kConvolutionLayers[] = {
    {"Conv1D Conv2D Conv3D", convolution, kConvolutionOptions, nullptr, kernel_and_bias},
    {"Conv1DTranspose Conv2DTranspose Conv3DTranspose", transposed, kConvolutionOptions, nullptr, kernel_and_bias},
    {"DepthwiseConv1D DepthwiseConv2D", depthwise, kConvolutionOptions, nullptr, kernel_and_bias},
    {"SeparableConv1D SeparableConv2D", separable, kConvolutionOptions, nullptr, two_kernels},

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

Lowerings convolution_layers() { return kConvolutionLayers; }

}  // namespace regraft::keras
