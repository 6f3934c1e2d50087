#include "formats/keras/lower/common.h"

#include "nn/images.h"

namespace regraft::keras {

using namespace ops;

void expect_size(Tensor weight, int64_t axis, int64_t size, std::string_view option) {
  if (!compatible(weight->type().dim(axis), size))
    fail("its option {} does not fit its weight of {}", quote(option), weight->type());
}

Tensor look_up(const Call& n, Tensor table, const Operand& indices, int64_t axis) {
  return take(table, n.is_keras2() ? Operand(checked_indices(to_indices(n.graph(), indices))) : indices, axis);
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

AttentionMask finite_mask(Tensor visible, Tensor scores, bool adds, bool zeroes) {
  return {visible, scores.dtype() == DType::float16 ? -3e4 : -1e9, adds, zeroes};
}

AttentionMask softmax_mask(const Config& config, Tensor visible, Tensor scores, std::string_view robust_option) {
  return finite_mask(visible, scores, config.version() < Version{3, 13} && !config.flag(robust_option),
                     config.version() >= Version{3, 10});
}

Tensor drop_out(const Call& n, Tensor x, double rate, Tensor shape) {
  if (!(rate >= 0 && rate <= 1)) fail("a rate of dropout must be from 0 to 1, got {}", rate);
  return n.is_training() && rate > 0 ? apply_dropout(x, rate, shape).values : x;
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

Tensor apply_kernel(Tensor x, Tensor kernel, const Convolution& how) {
  return convolve(as(x, kernel.dtype()), to_weights(kernel), how);
}

Shape kernel_sizes(Tensor kernel) {
  if (kernel.rank() < 3) fail("a kernel cannot be {}", kernel->type());
  return constant_integers(dims_between(kernel, 0, kernel.rank() - 2), "the size of the kernel");
}

Tensor resize_by_name(const Call& n, Tensor images, const Sizes& size, const std::string& method, bool antialias) {
  const Tensor sizes = to_vector(n.graph(), size);
  const auto resized = [&] {
    if (method == "nearest") return resize_images(images, sizes, Interpolation::nearest, false, true);
    if (method == "area") return resize_area(images, sizes, false);
    if (method == "bilinear" && !antialias) return resize_images(images, sizes, Interpolation::linear, false, true);
    if (method == "bicubic" && !antialias) return resize_images(images, sizes, Interpolation::cubic, false, true);
    const std::string kernel = method == "bilinear" ? "triangle" : method == "bicubic" ? "keyscubic" : method;
    const Tensor scales = cast(sizes, DType::float32) / cast(dims_of(images, {1, 2}), DType::float32);
    return scale_and_translate(images, sizes, scales, zeros_like(scales), kernel, antialias);
  };
  return n.to_compute_dtype(resized());
}

}  // namespace regraft::keras
