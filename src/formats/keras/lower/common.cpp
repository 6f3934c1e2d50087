#include "formats/keras/lower/common.h"

namespace regraft::keras {

using namespace ops;

Tensor with_rank(Tensor x, int rank, std::string_view what) {
  if (x.rank() != rank) fail("expected {} to have rank {}, got {}", what, rank, x->type());
  return x;
}

void expect_size(Tensor weight, int64_t axis, int64_t size, std::string_view option) {
  if (!compatible(weight->type().dim(axis), size))
    fail("its option {} does not fit its weight of {}", quote(option), weight->type());
}

Tensor along_axes(Tensor values, const Axes& axes, Tensor x) {
  const Axes sorted = normalize_axes(axes, x.rank());
  std::vector<Operand> sizes(x.rank() - (sorted.empty() ? x.rank() : sorted[0]), 1);
  for (const int64_t axis : sorted) sizes[axis - sorted[0]] = dim_of(x, axis);
  return values.rank() == 1 && sizes.size() == 1 ? values : reshape(values, Sizes(sizes));
}

Tensor l2_normalize(Tensor x, const Axes& axes, double epsilon) {
  return x / sqrt(maximum(sum(square(x), axes, keep_dims), epsilon));
}

Tensor look_up(const Call& n, Tensor table, const Operand& indices, int64_t axis) {
  if (!n.is_keras2()) return take(table, indices, axis);
  return n.tensorflow("GatherV2", {table, to_indices(n.graph(), indices), to_indices(n.graph(), axis)});
}

Tensor activate(const Call& n, Tensor x, std::string_view option, const char* fallback) {
  const std::string name = n.word(option, fallback);
  const Lowering* row = find_activation(name);
  if (!row) unsupported("the activation {} is not supported", quote(name));
  return name == "linear" ? x : row->lower(n.part(option).on(x))[0];
}

Weights with_bias(const Config& config, Weights weights) {
  if (config.flag("use_bias", true)) weights.push_back({"bias", weights[0].group});
  return weights;
}

SoftmaxStyle softmax_style(const Config& config, std::string_view robust_option) {
  return {config.version() < Version{3, 13} && !config.flag(robust_option), config.version() >= Version{3, 10}};
}

Tensor masked_softmax(Tensor x, const Axes& axes, Tensor mask, SoftmaxStyle style) {
  const double lowest = x.dtype() == DType::float16 ? -3e4 : -1e9;
  const Tensor is_kept = mask && mask.dtype() != DType::boolean ? mask > 0.5 : mask;
  if (mask) x = style.adds ? x + (1 - cast(mask, x.dtype())) * lowest : where(is_kept, x, lowest);
  const Tensor y = axes.size() == 1 ? softmax(x, axes[0]) : exp(x - logsumexp(x, axes, keep_dims));
  return mask && style.zeroes ? where(is_kept, y, 0) : y;
}

Tensor drop_out(const Call& n, Tensor x, double rate, Tensor shape) {
  if (!(rate >= 0 && rate <= 1)) fail("a rate of dropout must be from 0 to 1, got {}", rate);
  if (!n.is_training() || rate == 0) return x;
  const Tensor is_kept = random_uniform(n.graph(), shape ? shape : shape_of(x), DType::float32) >= rate;
  return where(is_kept, x * (rate < 1 ? 1 / (1 - rate) : 0), 0);
}

bool has_channels_first(const Config& config) {
  const std::string format = config.word("data_format", "channels_last");
  if (format != "channels_first" && format != "channels_last") fail("there is no data format {}", quote(format));
  return format == "channels_first";
}

Tensor to_channels_first(const Config& config, Tensor x) { return has_channels_first(config) ? x : moveaxis(x, -1, 1); }
Tensor from_channels_first(const Config& config, Tensor x) {
  return has_channels_first(config) ? x : moveaxis(x, 1, -1);
}

Tensor in_channels_last(const Config& config, Tensor x, const std::function<Tensor(Tensor)>& function) {
  return has_channels_first(config) ? moveaxis(function(moveaxis(x, 1, -1)), -1, 1) : function(x);
}

Axes spatial_axes(const Config& config, Tensor x) {
  if (x.rank() < 3) fail("expected a batch, channels and spatial axes, got {}", x->type());
  return has_channels_first(config) ? axis_range(2, x.rank()) : axis_range(1, x.rank() - 1);
}

Window window_of(const Config& config, const Shape& kernel) {
  const int rank = static_cast<int>(kernel.size());
  Window window{.strides = config.repeated("strides", rank, 1), .dilations = config.repeated("dilation_rate", rank, 1)};
  const std::string padding = config.word("padding", "valid");
  if (padding == "same") {
    window.padding = Padding::same_upper;
  } else if (padding == "causal" && rank == 1) {
    window.before = {window.dilations[0] * (kernel[0] - 1)};
  } else if (padding != "valid") {
    unsupported("the padding {} is not supported", quote(padding));
  }
  return window;
}

Tensor to_core_kernel(Tensor kernel) {
  Axes order = axis_range(0, kernel.rank() - 2);
  order.insert(order.begin(), {kernel.rank() - 1, kernel.rank() - 2});
  return transpose(kernel, order);
}

Tensor apply_kernel(Tensor x, Tensor kernel, const Convolution& how) {
  return convolve(to_tensor(graph_of(x), x, kernel.dtype()), to_core_kernel(kernel), how);
}

Shape kernel_sizes(Tensor kernel) {
  if (kernel.rank() < 3) fail("a kernel cannot be {}", kernel->type());
  return constant_integers(dims_between(kernel, 0, kernel.rank() - 2), "the size of the kernel");
}

Tensor resize_images(const Call& n, Tensor images, const Sizes& size, const std::string& method, bool antialias) {
  const Tensor sizes = to_vector(n.graph(), size);
  const auto resized = [&] {
    const Attributes centred{{"half_pixel_centers", true}};
    if (method == "nearest") return n.tensorflow("ResizeNearestNeighbor", {images, sizes}, centred);
    if (method == "area") return n.tensorflow("ResizeArea", {images, sizes});
    if (method == "bilinear" && !antialias) return n.tensorflow("ResizeBilinear", {images, sizes}, centred);
    if (method == "bicubic" && !antialias) return n.tensorflow("ResizeBicubic", {images, sizes}, centred);
    const std::string kernel = method == "bilinear" ? "triangle" : method == "bicubic" ? "keyscubic" : method;
    const Tensor scales = cast(sizes, DType::float32) / cast(dims_of(images, {1, 2}), DType::float32);
    return n.tensorflow("ScaleAndTranslate", {images, sizes, scales, zeros_like(scales)},
                        {{"kernel_type", kernel}, {"antialias", antialias}});
  };
  return n.to_compute_dtype(resized());
}

}  // namespace regraft::keras
