// Convolution and pooling.
#include <algorithm>

#include "formats/onnx/lower/common.h"

namespace regraft::onnx {
namespace {

using namespace ops;

/// A list with an entry for each spatial axis, or zeros if it is absent.
Shape per_axis(const OnnxNode& n, std::string_view name, size_t spatial_rank) {
  Shape list = n.has(name) ? n.integers(name) : Shape(spatial_rank);
  // Some exporters put the batch and the channels in front.
  if (list.size() == spatial_rank + 2) list.erase(list.begin(), list.begin() + 2);
  if (list.size() != spatial_rank || std::ranges::min(list) < 0) {
    fail("expected {} sizes in the attribute {}, got {}", spatial_rank, quote(name), list);
  }
  return list;
}

Tensor lower_conv_transpose(const OnnxNode& n) {
  const Convolution how = convolution_of(n, n.input(1));
  const size_t rank = how.window.strides.size();
  const Tensor sizes = n.has("output_shape") ? to_vector(n.graph(), per_axis(n, "output_shape", rank)) : Tensor();
  const Tensor y = conv_transpose(n.input(0), n.input(1), how, per_axis(n, "output_padding", rank), sizes);
  return add_bias(y, per_channel(n.optional_input(2), y));
}

Tensor lower_deform_conv(const OnnxNode& n) {
  const Tensor y = deform_conv(n.input(0), n.input(1), n.input(2), n.optional_input(4), convolution_of(n, n.input(1)),
                               n.attr("offset_group", 1));
  return add_bias(y, per_channel(n.optional_input(3), y));
}

Tensors lower_max_pool(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const Pooling how = pooling_of(n);
  const bool column_major = n.flag("storage_order");
  if (n.output_count() == 1) return {pool_max(x, how)};

  Tensor offsets = pool_max_indices(x, how);
  const Tensor pixels = count_over(x, spatial_axes(x));
  if (column_major) offsets = take(flatten(reverse_axes(reshape(iota(pixels), flip(spatial_size(x), {0})))), offsets);
  return {pool_max(x, how), offsets + (iota_along(x, 0) * dim_of(x, 1) + iota_along(x, 1)) * pixels};
}

Tensor max_unpool(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const auto [kernel, window, count_padding] = pooling_of(n);
  Tensor shape = n.optional_input(2);
  if (!shape) {
    const Tensor reach = covered_shape(x, Array(kernel), window);
    shape = to_vector(n.graph(), {dims_between(x, 0, 2), reach - Array(window.before) - Array(window.after)});
  }
  return reshape(put(full(n.graph(), {prod(shape)}, 0, x.dtype()), n.input(1), x, 0, Combine::replace), shape);
}

/// The p-norm of whatever `total` adds up. Its gradient at zero is zero.
Tensor p_norm(const OnnxNode& n, const std::function<Tensor(Tensor)>& total) {
  const double p = n.opset() < 2 ? n.attr("p", 2.0f) : static_cast<double>(n.attr("p", 2));
  if (p <= 0) fail("the attribute 'p' must be positive, but is {}", p);
  const Tensor powers = total(power(abs(widened(n.input(0))), p));
  return as(where(equal(powers, 0), 0, power(where(equal(powers, 0), 1, powers), 1 / p)), n.input(0).dtype());
}

Tensor lp_pool(const OnnxNode& n) {
  Pooling how = pooling_of(n);
  how.count_padding = true;
  return p_norm(n, [&](Tensor x) {
    const Tensor sizes = spatial_size(pool_average(x, how));
    // An average does not count what a last window has beyond the padding, so make that padding too.
    if (std::exchange(how.window.ceil_mode, false)) {
      std::ranges::transform(how.window.after, how.window.strides, how.window.after.begin(), std::plus<>());
    }
    const Tensor averages = slice(pool_average(x, how), Shape(how.kernel.size()), sizes, spatial_axes(x));
    return averages * element_count(how.kernel);
  });
}

Tensor global_lp_pool(const OnnxNode& n) {
  return p_norm(n, [](Tensor x) { return sum(x, spatial_axes(x), keep_dims); });
}

Tensor lower_col2im(const OnnxNode& n) {
  return col2im(n.input(0), n.input(1), n.input(2), window_of(n, static_cast<int>(elements_of(n.input(1)).size())));
}

constexpr Lowering kConvolutionOps[] = {
    {"Conv", 1, conv_with_bias, kAllInputs, {1, 2}, ",m~,m"},
    {"ConvTranspose", 1, lower_conv_transpose, kAllInputs, {1, 2}},
    {"DeformConv", 19, lower_deform_conv, kAllInputs, {1, 3}, "n~,m~,n_*,m,n_*"},
    {"Col2Im", 18, lower_col2im, {0}},
    {"AveragePool", 1, [](const OnnxNode& n) { return average_pool_of(n, n.input(0)); }},
    {"MaxPool", 1, lower_max_pool},
    {"MaxUnpool", 9, max_unpool, {0}},
    {"LpPool", 1, lp_pool},
    {"GlobalAveragePool", 1, [](const OnnxNode& n) { return mean(n.input(0), spatial_axes(n.input(0)), keep_dims); }},
    {"GlobalMaxPool", 1, [](const OnnxNode& n) { return max(n.input(0), spatial_axes(n.input(0)), keep_dims); }},
    {"GlobalLpPool", 1, global_lp_pool},
};

}  // namespace

Lowerings convolution_lowerings() { return kConvolutionOps; }

}  // namespace regraft::onnx
