// Convolution and pooling.
#include <algorithm>

#include "formats/onnx/lower/table.h"
#include "formats/onnx/lower/window.h"
#include "nn/all.h"

namespace regraft::onnx {
namespace {

using namespace ops;

Axes spatial_axes(Tensor x) { return axis_range(2, x.rank()); }
Tensor spatial_shape(Tensor x) { return dims_of(x, spatial_axes(x)); }
Tensor with_bias(Tensor y, Tensor bias) { return bias ? y + per_channel(bias, y) : y; }

Tensor lower_conv(const OnnxNode& n) {
  return with_bias(convolve(n.input(0), n.input(1), convolution_of(n, n.input(1))), n.optional_input(2));
}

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

Tensor conv_transpose(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const Tensor weights = n.input(1);
  Convolution how = convolution_of(n, weights);
  Window& window = how.window;
  const size_t rank = window.strides.size();
  const Shape extra = per_axis(n, "output_padding", rank);
  // All that the kernel reaches, before anything is cropped.
  const Tensor reach =
      (spatial_shape(x) - 1) * Array(window.strides) + (spatial_shape(weights) - 1) * Array(window.dilations) + 1;
  const auto transposed = [&](Tensor sizes) {
    return conv_input_grad(x, weights, {dim_of(x, 0), dim_of(weights, 1) * how.groups, sizes}, how);
  };

  Tensor before = constant(n.graph(), Array(window.before));
  Tensor sizes = reach + Array(extra) - before - Array(window.after);
  if (n.has("output_shape") || window.padding != Padding::given) {
    sizes = n.has("output_shape") ? constant(n.graph(), Array(per_axis(n, "output_shape", rank)))
                                  : spatial_shape(x) * Array(window.strides);
    const Tensor total = maximum(reach + Array(extra) - sizes, 0);
    before = truncate_divide(total + (window.padding == Padding::same_upper ? 0 : 1), 2);
  } else if (std::ranges::equal(extra, window.strides, std::less<>())) {
    // The usual case: the gradient of a convolution with the same attributes.
    return with_bias(transposed(sizes), n.optional_input(2));
  }
  window = {window.strides, window.dilations};
  return with_bias(pad(transposed(reach), {0, 0, -before}, {0, 0, sizes + before - reach}), n.optional_input(2));
}

Pooling pooling_of(const OnnxNode& n) {
  Pooling how{n.attr<Shape>("kernel_shape"), window_of(n, n.input(0).rank() - 2)};
  how.window.ceil_mode = n.flag("ceil_mode");
  return how;
}

Tensor average_pool(const OnnxNode& n) {
  Pooling how = pooling_of(n);
  how.count_padding = n.flag("count_include_pad");
  return pool_average(n.input(0), how);
}

Tensors lower_max_pool(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const Pooling how = pooling_of(n);
  const bool column_major = n.flag("storage_order");
  if (n.output_count() == 1) return {pool_max(x, how)};

  Tensor offsets = pool_max_indices(x, how);
  const Tensor pixels = count_over(x, spatial_axes(x));
  if (column_major) {
    Axes reversed = axis_range(0, x.rank() - 2);
    std::ranges::reverse(reversed);
    const Tensor table = transpose(reshape(iota(pixels), flip(spatial_shape(x), {0})), reversed);
    offsets = take(reshape(table, {pixels}), offsets);
  }
  return {pool_max(x, how), offsets + (iota_along(x, 0) * dim_of(x, 1) + iota_along(x, 1)) * pixels};
}

Tensor max_unpool(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const auto [kernel, window, count_padding] = pooling_of(n);
  Tensor shape = n.optional_input(2);
  if (!shape) {
    const Tensor reach = (spatial_shape(x) - 1) * Array(window.strides) + Array(kernel);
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
    const Tensor sizes = spatial_shape(pool_average(x, how));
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

/// Adds each column of [batch, channels * block, positions] to its block of the image.
Tensor col2im(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const Tensor image = n.input(1);
  const Tensor block = n.input(2);
  const int rank = static_cast<int>(elements_of(image).size());
  const Window window = window_of(n, rank);
  const Tensor padded = image + Array(window.before) + Array(window.after);

  // For each [place in the block..., position...], the offset in the padded image.
  Tensor offsets = to_indices(n.graph(), 0);
  for (int axis = 0; axis < rank; ++axis) {
    const Tensor slack = take(padded, axis) - (take(block, axis) - 1) * window.dilations[axis] - 1;
    const Tensor starts = iota(floor_divide(slack, window.strides[axis]) + 1) * window.strides[axis];
    offsets = offsets * take(padded, axis) + align_with_axis(starts, rank + axis, 2 * rank) +
              align_with_axis(iota(take(block, axis)) * window.dilations[axis], axis, 2 * rank);
  }
  const Tensor leading = to_vector(n.graph(), {dim_of(x, 0), truncate_divide(dim_of(x, 1), prod(block))});
  const Tensor columns = reshape(x, {leading, shape_of(offsets)});
  const Tensor sums = put(full(n.graph(), {leading, prod(padded)}, 0, x.dtype()), offsets, columns, 2, Combine::add);
  return slice(reshape(sums, {leading, padded}), window.before, image + Array(window.before), axis_range(2, rank + 2));
}

constexpr Lowering kConvolutions[] = {
    {"Conv", 1, lower_conv, Operands::all(), {1, 2}},
    {"ConvTranspose", 1, conv_transpose, Operands::all(), {1, 2}},
    {"Col2Im", 18, col2im, {0}},
    {"AveragePool", 1, average_pool},
    {"MaxPool", 1, lower_max_pool},
    {"MaxUnpool", 9, max_unpool, {0}},
    {"LpPool", 1, lp_pool},
    {"GlobalAveragePool", 1, [](const OnnxNode& n) { return mean(n.input(0), spatial_axes(n.input(0)), keep_dims); }},
    {"GlobalMaxPool", 1, [](const OnnxNode& n) { return max(n.input(0), spatial_axes(n.input(0)), keep_dims); }},
    {"GlobalLpPool", 1, global_lp_pool},
};

}  // namespace

Lowerings convolution_lowerings() { return kConvolutions; }

}  // namespace regraft::onnx
