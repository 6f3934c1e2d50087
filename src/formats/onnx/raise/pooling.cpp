#include "ops/pooling.h"

#include <algorithm>
#include <cmath>

#include "formats/onnx/raise/table.h"
#include "ops/convolution.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/shape.h"

namespace regraft::onnx {
namespace {

using namespace ops;

Geometry geometry_of(const CoreNode& n, Tensor image_size) {
  const auto& how = n.params<Pooling>();
  return {how.window, image_size, vector_of(n.graph(), how.kernel)};
}

/// Whether ONNX's pooling op, which has dilations from the opset `dilated_since` on, can take this image as it is.
std::optional<Attributes> pooling_attributes(const CoreNode& n, const Geometry& geometry, int dilated_since) {
  std::optional<Attributes> attrs = window_attributes(geometry);
  if (!attrs || n.input(0).rank() > 5 || (attrs->contains("dilations") && n.opset() < dilated_since)) return {};
  // onnxruntime refuses padding that is as wide as the kernel.
  const bool is_narrow = is_nonnegative(geometry.kernel - 1 - maximum(geometry.before, geometry.reach));
  return is_narrow || attrs->contains("auto_pad") ? attrs : std::nullopt;
}

Tensor windows_for_maxima(Tensor x, const Geometry& geometry) {
  return geometry.windows(geometry.padded(x, constant(graph_of(x), Array::scalar(-HUGE_VAL).cast(x.dtype()))));
}

Tensor raise_max_pool(const CoreNode& n) {
  const Tensor x = n.input(0);
  const Geometry geometry = geometry_of(n, spatial_size(x));
  if (is_float(n.dtype())) {
    if (const auto attrs = pooling_attributes(n, geometry, 10)) return n.as("MaxPool", {x}, *attrs);
    const Attributes attrs = unpadded_attributes(geometry);
    if (x.rank() <= 5 && !attrs.contains("dilations")) return n.as("MaxPool", {geometry.padded(x, -HUGE_VAL)}, attrs);
  }
  return max(windows_for_maxima(x, geometry), {2});
}

Tensor raise_max_pool_indices(const CoreNode& n) {
  const Tensor x = n.input(0);
  const Geometry geometry = geometry_of(n, spatial_size(x));
  const Tensor area = prod(geometry.image);
  if (const auto attrs = pooling_attributes(n, geometry, 10); attrs && is_float(n.dtype())) {
    // ONNX counts through the whole batch.
    return fmod(standard_many(n.graph(), "MaxPool", {x}, {{n.dtype(), n.type().shape}, n.type()}, *attrs)[1], area);
  }
  const Tensor windows = windows_for_maxima(x, geometry);
  const Tensor offsets = geometry.windows(geometry.padded(reshape(iota(area), {1, 1, geometry.image}), area));
  const Tensor wins = equal(windows, max(windows, {2}, keep_dims)) | isnan(windows);
  return minimum(min(where(wins, offsets, area), {2}), area - 1);
}

Tensor raise_max_pool_grad(const CoreNode& n) {
  const auto& how = n.params<Pooling>();
  const Tensor x = n.input(0);
  const auto flat = [](Tensor images) { return merge_axes(images, 2, images.rank()); };
  const Geometry geometry = geometry_of(n, spatial_size(x));
  const Combine combine = is_nonnegative(Array(how.window.strides) - geometry.extent) ? Combine::replace : Combine::add;
  const Tensor base = zeros({dims_between(x, 0, 2), prod(geometry.image)}, x);
  return reshape(put_along_axis(base, flat(pool_max_indices(x, how)), flat(n.input(1)), 2, combine), shape_of(x));
}

/// Averaging, as a convolution of each channel by itself with a kernel of ones.
class Averaging {
 public:
  Averaging(const CoreNode& n, Tensor image_size)
      : n_(n), geometry_(geometry_of(n, image_size)), ones_(ones_of(geometry_.kernel)) {}

  Tensor forward(Tensor x) const {
    const Tensor totals = convolve(separated(x), ones_, {geometry_.window});
    return reshape(totals / counts(), {dims_between(x, 0, 2), geometry_.outputs});
  }

  Tensor backward(Tensor grad, Tensor image_shape) const {
    const Tensor shares = separated(grad) / counts();
    const Sizes shape{dim_of(shares, 0), 1, geometry_.image};
    return reshape(conv_input_grad(shares, ones_, shape, {geometry_.window}), image_shape);
  }

 private:
  static Tensor separated(Tensor x) { return expand_dims(merge_axes(x, 0, 2), {1}); }
  Tensor ones_of(Tensor size) const { return full(n_.graph(), {1, 1, size}, 1, n_.dtype()); }

  /// How many cells each window averages. The axes are independent, so it is a product of one count for each.
  Tensor counts() const {
    const auto& how = n_.params<Pooling>();
    const Tensor low = how.count_padding ? -geometry_.before : geometry_.before * 0;
    const Tensor high = how.count_padding ? geometry_.image + geometry_.after : geometry_.image;
    const auto spatial_rank = static_cast<int>(how.kernel.size());
    Tensor product = to_indices(n_.graph(), 1);
    for (int k = 0; k < spatial_rank; ++k) {
      const Tensor starts = iota(take(geometry_.outputs, k)) * how.window.strides[k] - take(geometry_.before, k);
      const Tensor cells = expand_dims(starts, {1}) + iota(take(geometry_.kernel, k)) * how.window.dilations[k];
      product = product * align_with_axis(sum((cells >= take(low, k)) & (cells < take(high, k)), {1}), k, spatial_rank);
    }
    return cast(maximum(product, 1), n_.dtype());
  }

  const CoreNode& n_;
  Geometry geometry_;
  Tensor ones_;
};

Tensor raise_avg_pool(const CoreNode& n) {
  const bool count_padding = n.params<Pooling>().count_padding;
  const Tensor x = n.input(0);
  const Geometry geometry = geometry_of(n, spatial_size(x));
  std::optional<Attributes> attrs = pooling_attributes(n, geometry, 19);
  const bool counts_too_much =
      count_padding && !is_nonnegative(geometry.after - geometry.reach) && geometry.after != geometry.reach;
  if (!attrs || counts_too_much || n.dtype() == DType::float64) return Averaging(n, geometry.image).forward(x);
  (*attrs)["count_include_pad"] = count_padding;
  return n.as("AveragePool", {x}, *attrs);
}

Tensor raise_avg_pool_grad(const CoreNode& n) {
  const Tensor shape = n.input(1);
  return Averaging(n, take(shape, Array(axis_range(2, n.type().rank())))).backward(n.input(0), shape);
}

constexpr Raising kPoolingRaisings[] = {
    {&max_pool_op, raise_max_pool, kNumbers}, {&max_pool_indices_op, raise_max_pool_indices, kNumbers},
    {&max_pool_grad_op, raise_max_pool_grad}, {&avg_pool_op, raise_avg_pool},
    {&avg_pool_grad_op, raise_avg_pool_grad},
};

}  // namespace

Raisings pooling_raisings() { return kPoolingRaisings; }

}  // namespace regraft::onnx
