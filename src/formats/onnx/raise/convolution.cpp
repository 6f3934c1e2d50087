// onnxruntime has no convolutions of float64, so those become matrix products.
#include "ops/convolution.h"

#include "formats/onnx/raise/table.h"
#include "ops/elementwise.h"
#include "ops/matmul.h"
#include "ops/shape.h"
#include "ops/slicing.h"

namespace regraft::onnx {
namespace {

using namespace ops;

/// Splits an axis into the groups and the channels of each.
Tensor in_groups(Tensor x, int64_t axis, int64_t groups) {
  return reshape(x, shape_with(x, axis, to_vector(graph_of(x), {groups, truncate_divide(dim_of(x, axis), groups)})));
}

Tensor convolve_by_product(Tensor x, Tensor weights, const Geometry& geometry, int64_t groups) {
  const Tensor windows = merge_axes(geometry.windows(geometry.padded(x, 0)), 3, x.rank() + 1);
  const Tensor columns = merge_axes(in_groups(windows, 1, groups), 2, 4);
  const Tensor rows = in_groups(flatten_2d(weights, 1), 0, groups);
  return reshape(matrix_product(rows, columns, {}), {dim_of(x, 0), dim_of(weights, 0), geometry.outputs});
}

Tensor raise_conv(const CoreNode& n) {
  const auto& [window, groups] = n.params<Convolution>();
  const Tensor x = n.input(0);
  const Tensor weights = n.input(1);
  const Geometry geometry(window, spatial_size(x), spatial_size(weights));
  if (n.dtype() == DType::float64) return convolve_by_product(x, weights, geometry, groups);
  const std::optional<Attributes> with_padding = window_attributes(geometry);
  Attributes attrs = with_padding.value_or(unpadded_attributes(geometry));
  attrs["group"] = groups;
  return n.as("Conv", {with_padding ? x : geometry.padded(x, 0), weights}, attrs);
}

/// Puts `stride - 1` zeros after each element.
Tensor spread(Tensor x, const Shape& strides) {
  for (int axis = 2; axis < x.rank(); ++axis) {
    if (strides[axis - 2] == 1) continue;
    const Tensor cells = expand_dims(x, {axis + 1});
    x = merge_axes(pad(cells, Shape(cells.rank()), on_axis(cells, axis + 1, strides[axis - 2] - 1)), axis, axis + 2);
  }
  return x;
}

/// The gradient, spread out, is convolved with the mirrored kernel.
Tensor input_grad_by_convolving(Tensor grad, Tensor weights, const Geometry& geometry, int64_t groups) {
  const Tensor mirrored = flip(weights, axis_range(2, weights.rank()));
  const Tensor swapped = merge_axes(swapaxes(in_groups(mirrored, 0, groups), 1, 2), 0, 2);
  const Tensor sparse = spread(grad, geometry.window.strides);
  const Tensor padded = pad_spatial(sparse, geometry.extent - 1 - geometry.before,
                                    geometry.image + geometry.before - spatial_size(sparse));
  return convolve(padded, swapped, {{.dilations = geometry.window.dilations}, groups});
}

Tensor raise_conv_input_grad(const CoreNode& n) {
  const auto& [window, groups] = n.params<Convolution>();
  const Tensor grad = n.input(0);
  const Tensor weights = n.input(1);
  const Geometry geometry(window, take(n.input(2), Array(axis_range(2, grad.rank()))), spatial_size(weights));
  if (n.dtype() == DType::float64) return input_grad_by_convolving(grad, weights, geometry, groups);

  // How far the windows reach past the end of the image. It is negative where they fall short of it.
  const Tensor excess =
      (spatial_size(grad) - 1) * Array(window.strides) + geometry.extent - geometry.before - geometry.image;
  Attributes attrs = unpadded_attributes(geometry);
  attrs["group"] = groups;
  if (geometry.before->known() && excess->known()) {
    attrs["pads"] = *known_integers(concatenate({geometry.before, maximum(excess, 0)}));
    if (!is_nonnegative(excess)) attrs["output_padding"] = *known_integers(maximum(-excess, 0));
    return n.as("ConvTranspose", {grad, weights}, attrs);
  }
  Type whole = n.type();
  std::fill(whole.shape->begin() + 2, whole.shape->end(), Dim::unknown());
  return pad_spatial(standard("ConvTranspose", {grad, weights}, whole, attrs), -geometry.before, -excess);
}

/// The batch becomes the channels, and the gradient the kernel, whose strides and dilations trade places.
Tensor raise_conv_weights_grad(const CoreNode& n) {
  const auto& [window, groups] = n.params<Convolution>();
  const Tensor x = n.input(0);
  const Axes spatial = axis_range(2, x.rank());
  const Geometry geometry(window, spatial_size(x), take(n.input(2), Array(spatial)));
  const Tensor images = merge_axes(swapaxes(in_groups(geometry.padded(x, 0), 1, groups), 0, 2), 1, 3);
  const Tensor product = convolve(images, swapaxes(n.input(1), 0, 1),
                                  {{.strides = window.dilations, .dilations = window.strides}, groups});
  return swapaxes(slice(product, Shape(spatial.size()), geometry.kernel, spatial), 0, 1);
}

constexpr Raising kConvolutionRaisings[] = {
    {&conv_op, raise_conv},
    {&conv_input_grad_op, raise_conv_input_grad},
    {&conv_weights_grad_op, raise_conv_weights_grad},
};

}  // namespace

Raisings convolution_raisings() { return kConvolutionRaisings; }

}  // namespace regraft::onnx
