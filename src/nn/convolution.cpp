#include "nn/convolution.h"

#include <algorithm>

#include "nn/sampling.h"
#include "ops/all.h"
#include "ops/arrays.h"
#include "ops/operands.h"

namespace regraft::ops {
namespace {

/// From an image that is split into blocks to a deep one, before its channels are merged.
Axes depth_order(DepthOrder order) {
  if (order == DepthOrder::channels_last) return {0, 1, 3, 2, 4, 5};
  return order == DepthOrder::channels_first ? Axes{0, 3, 5, 1, 2, 4} : Axes{0, 1, 3, 5, 2, 4};
}

}  // namespace

Axes kernel_to_weights(int rank) {
  Axes order = axis_range(0, rank - 2);
  order.insert(order.begin(), {rank - 1, rank - 2});
  return order;
}

Tensor over_batch_axes(Tensor x, int64_t count, const std::function<Tensor(Tensor)>& function) {
  if (count == 1) return function(x);
  const Tensor y = function(merge_axes(x, 0, count));
  return reshape(y, {dims_between(x, 0, count), dims_between(y, 1, y.rank())});
}

Tensor covered_shape(Tensor x, const Operand& kernel, const Window& window) {
  return (spatial_size(x) - 1) * Array(window.strides) +
         (to_indices(graph_of(x), kernel) - 1) * Array(window.dilations) + 1;
}

Tensor conv_transpose_to(Tensor x, Tensor weights, Tensor sizes, const Convolution& how) {
  return conv_input_grad(x, weights, {dim_of(x, 0), dim_of(weights, 1) * how.groups, sizes}, how);
}

Tensor conv_transpose(Tensor x, Tensor weights, Convolution how, const Shape& extra, Tensor sizes) {
  Window& window = how.window;
  const Tensor covered = covered_shape(x, spatial_size(weights), window);
  Tensor before = constant(graph_of(x), Array(window.before));
  if (sizes || window.padding != Padding::given) {
    if (!sizes) sizes = spatial_size(x) * Array(window.strides);
    const Tensor total = maximum(covered + Array(extra) - sizes, 0);
    before = truncate_divide(total + (window.padding == Padding::same_upper ? 0 : 1), 2);
  } else {
    sizes = covered + Array(extra) - before - Array(window.after);
    if (std::ranges::equal(extra, window.strides, std::less<>())) return conv_transpose_to(x, weights, sizes, how);
  }
  window = {window.strides, window.dilations};
  return pad_spatial(conv_transpose_to(x, weights, covered, how), -before, sizes + before - covered);
}

/// Samples the image at each tap's own position, then multiplies by the weights as one matrix.
Tensor deform_conv(Tensor x, Tensor weights, Tensor offsets, Tensor mask, const Convolution& how,
                   int64_t offset_groups) {
  const auto& [window, groups] = how;
  if (groups < 1 || offset_groups < 1) fail("expected at least 1 group, got {} and {}", groups, offset_groups);
  const int rank = x.rank() - 2;
  const Tensor images = dim_of(x, 0) * offset_groups;
  const Tensor output = spatial_size(offsets);
  offsets = reshape(widened(offsets), {images, spatial_size(weights), rank, output});
  std::vector<Taps> taps;
  Tensor is_outside;
  for (int axis = 0; axis < rank; ++axis) {
    const Tensor offset = take(offsets, axis, rank + 1);
    const Tensor positions =
        offset + (iota_along(offset, 1 + axis) * window.dilations[axis] +
                  iota_along(offset, 1 + rank + axis) * window.strides[axis] - window.before[axis]);
    taps.push_back(taps_around(positions, Interpolation::linear));
    is_outside = is_outside ? is_outside | (positions <= -1) : positions <= -1;
  }
  Tensor samples =
      sample_pixels(reshape(x, {images, truncate_divide(dim_of(x, 1), offset_groups), spatial_size(x)}), taps);
  // At exactly -1 the first pixel has no weight, but still a slope.
  samples = where(expand_dims(is_outside, {1}) & isnan(samples), 0, samples);
  if (mask) samples = samples * reshape(mask, {images, 1, spatial_size(weights), output});
  const Tensor depth = count_over(weights, axis_range(1, rank + 2));
  const Tensor products =
      matmul(reshape(weights, {groups, -1, depth}), reshape(samples, {dim_of(x, 0), groups, depth, prod(output)}));
  return reshape(products, {dim_of(x, 0), dim_of(weights, 0), output});
}

Tensor extract_patches(Tensor x, const Shape& kernel, const Window& window, const Operand& fill) {
  const int count = x.rank() - 2;
  if (std::ranges::min(kernel) < 1 || std::ranges::max(kernel) > INT32_MAX)
    fail("a kernel cannot have the sizes {}", kernel);
  const Geometry at(window.completed(count), dims_between(x, 1, count + 1), to_vector(graph_of(x), kernel));
  Tensor total = at.before + at.after;
  // Where the windows fall short of the end, TensorFlow's kernel for volumes centres them by a negative padding.
  if (count == 3 && window.padding != Padding::given)
    total = (at.outputs - 1) * Array(at.window.strides) + at.extent - at.image;
  x = pad_axes(x, axis_range(1, count + 1), truncate_divide(total, 2), total - truncate_divide(total, 2), fill);
  Axes order{0};
  for (int i = count - 1; i >= 0; --i) {
    const Tensor starts = iota(maximum(take(at.outputs, i), 0)) * at.window.strides[i];
    x = take(x, expand_dims(starts, {1}) + iota(take(at.kernel, i)) * at.window.dilations[i], 1 + i);
    order.insert(order.begin() + 1, 1 + 2 * i);
  }
  // Each position is followed by its own axis of cells.
  std::ranges::copy(all_but(order, x.rank()), std::back_inserter(order));
  return merge_axes(transpose(x, order), 1 + count, 1 + 2 * count);
}

Tensor col2im(Tensor columns, Tensor image_size, Tensor kernel, const Window& window) {
  ir::Graph& graph = graph_of(columns);
  const Geometry at(window, image_size, kernel);
  const Tensor padded = image_size + at.before + at.after;
  // For each [cell of the kernel, position...], the offset in the padded image.
  const Tensor offsets = squeeze(at.windows(reshape(iota(prod(padded)), {1, 1, padded})), {0, 1});
  const Tensor leading = to_vector(graph, {dim_of(columns, 0), truncate_divide(dim_of(columns, 1), prod(kernel))});
  const Tensor zeros = full(graph, {leading, prod(padded)}, 0, columns.dtype());
  const Tensor sums = put(zeros, offsets, reshape(columns, {leading, shape_of(offsets)}), 2, Combine::add);
  return pad_spatial(reshape(sums, {leading, padded}), -at.before, -at.after);
}

const Shape& checked_block(const Shape& block, Tensor x) {
  if (std::ssize(block) >= x.rank() || std::ranges::any_of(block, [](int64_t size) { return size < 1; }))
    fail("the block {} does not fit {}", block, x->type());
  element_count(block);  // Refuses a count that overflows.
  return block;
}

Tensor split_into_blocks(Tensor x, int64_t first, const Shape& block) {
  std::vector<Operand> sizes{dims_between(x, 0, first)};
  for (const int64_t size : checked_block(block, x))
    sizes.insert(sizes.end(), {truncate_divide(dim_of(x, first++), size), size});
  sizes.emplace_back(dims_between(x, first, x.rank()));
  return reshape(x, Sizes(sizes));
}

Tensor merge_blocks(Tensor x, int64_t first, int64_t count) {
  for (int64_t axis = first; axis < first + count; ++axis) x = merge_axes(x, axis, axis + 2);
  return x;
}

Tensor space_to_depth(Tensor x, int64_t size, DepthOrder order) {
  const bool is_last = order == DepthOrder::channels_last;
  const Tensor blocks = split_into_blocks(with_rank(x, 4), is_last ? 1 : 2, {size, size});
  return merge_axes(transpose(blocks, depth_order(order)), is_last ? 3 : 1, is_last ? 6 : 4);
}

Tensor depth_to_space(Tensor x, int64_t size, DepthOrder order) {
  const int axis = order == DepthOrder::channels_last ? 3 : 1;
  const Tensor channels = truncate_divide(dim_of(x, axis), element_count(checked_block({size, size}, with_rank(x, 4))));
  const Sizes depth = order == DepthOrder::pixel_shuffle ? Sizes{channels, size, size} : Sizes{size, size, channels};
  const Tensor split =
      reshape(x, {dims_between(x, 0, axis), to_vector(graph_of(x), depth), dims_between(x, axis + 1, 4)});
  return merge_blocks(transpose(split, inverse_permutation(depth_order(order))), axis == 3 ? 1 : 2, 2);
}

}  // namespace regraft::ops
