#include "nn/geometry.h"

#include "ops/elementwise.h"
#include "ops/shape.h"

namespace regraft::ops {

Geometry::Geometry(const Window& given, Tensor image_size, Tensor kernel_size)
    : window(given), image(image_size), kernel(kernel_size), extent((kernel - 1) * Array(window.dilations) + 1) {
  const Tensor strides = to_vector(graph_of(image), window.strides);
  const bool is_strided = window.strides != Shape(window.strides.size(), 1);
  const auto covered = [&] { return (outputs - 1) * strides + extent; };
  if (window.padding != Padding::given) {
    outputs = truncate_divide(image + strides - 1, strides);
    // A kernel of one cell needs no padding, whatever the size of the image.
    const Tensor total = is_strided ? where(equal(extent, 1), 0, maximum(covered() - image, 0)) : extent - 1;
    before = truncate_divide(window.padding == Padding::same_upper ? total : total + 1, 2);
    reach = after = total - before;
    return;
  }
  before = to_vector(graph_of(image), window.before);
  reach = after = to_vector(graph_of(image), window.after);
  const Tensor slack = image + before + after - extent;
  outputs = truncate_divide(slack + strides, strides);
  if (window.ceil_mode) {
    outputs = truncate_divide(minimum(slack + strides - 1, image + before - 1) + strides, strides);
    if (is_strided) reach = maximum(covered() - image - before, after);
  }
}

Tensor Geometry::overhang() const {
  if (!window.ceil_mode || window.padding != Padding::given)
    return to_vector(graph_of(image), Shape(window.strides.size()));
  return (outputs - 1) * Array(window.strides) + extent - image - before - after;
}

Tensor Geometry::padded(Tensor x, const Operand& value) const { return pad_spatial(x, before, reach, value); }

Tensor Geometry::windows(Tensor x) const {
  const int spatial_rank = x.rank() - 2;
  for (int k = spatial_rank - 1; k >= 0; --k) {
    const Tensor cells = expand_dims(iota(take(kernel, k)) * window.dilations[k], {1});
    x = take(x, cells + iota(take(outputs, k)) * window.strides[k], 2 + k);
  }
  Axes order{0, 1};
  for (const int first : {2, 3}) {
    for (int k = 0; k < spatial_rank; ++k) order.push_back(first + 2 * k);
  }
  return merge_axes(transpose(x, order), 2, 2 + spatial_rank);
}

Tensor spatial_size(Tensor x) { return dims_between(x, 2, x.rank()); }

Tensor pad_spatial(Tensor x, Tensor before, Tensor after, const Operand& value) {
  return pad(x, {0, 0, before}, {0, 0, after}, PadMode::constant, value);
}

}  // namespace regraft::ops
