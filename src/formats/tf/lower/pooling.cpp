// Pooling, and the other ops that slide a window without multiplying.
#include "formats/tf/lower/common.h"
#include "formats/tf/lower/derivatives.h"

namespace regraft::tf {
namespace {

using namespace ops;

/// The V2 ops take the kernel and the strides as their last two inputs.
Pooling pooling_of(const TfNode& n) {
  const bool as_inputs = n.op().ends_with("V2");
  const Shape kernel = as_inputs ? constant_integers(n.input(-2), "the kernel") : n.attr<Shape>("ksize");
  const Shape strides = as_inputs ? constant_integers(n.input(-1), "the strides") : n.attr<Shape>("strides");
  const int rank = static_cast<int>(kernel.size());
  return {spatial_entries(n, kernel, rank, "kernel sizes"), window_of(n, strides, rank)};
}

template <Tensor (*Pool)(Tensor, const Pooling&)>
Tensor pool(const TfNode& n) {
  return from_channels_first(n, Pool(to_channels_first(n, n.input(0)), pooling_of(n)));
}

/// For ops whose inputs are the image, its pooled form, which is not needed, and a gradient.
template <Tensor (*Route)(Tensor, Tensor, const Pooling&)>
Tensor route_by_maxima(const TfNode& n) {
  return from_channels_first(n,
                             Route(to_channels_first(n, n.input(0)), to_channels_first(n, n.input(2)), pooling_of(n)));
}

Tensor avg_pool_grad(const TfNode& n) {
  const Tensor grad = to_channels_first(n, n.input(1));
  return from_channels_first(
      n, pool_average_grad(grad, shape_to_channels_first(n, n.input(0), grad.rank()), pooling_of(n)));
}

// An argmax is a row-major offset into one image of input 0, or with `include_batch_in_index` into all of them.

Tensor image_starts(const TfNode& n) { return iota_along(n.input(0), 0) * count_over(n.input(0), {1, 2, 3}); }

Tensor offsets_of(const TfNode& n, Tensor argmax) {
  const Tensor offsets = checked_indices(argmax);
  return n.attr("include_batch_in_index", false) ? offsets : offsets + image_starts(n);
}

Tensors max_pool_with_argmax(const TfNode& n) {
  const Tensor x = with_rank(n.input(0), 4, "the input");
  Tensor argmax = pool<pool_max_indices>(n) * dim_of(x, 3) + iota_along(x, 3);
  if (n.attr("include_batch_in_index", false)) argmax = argmax + image_starts(n);
  return {pool<pool_max>(n), as_index_type(n, argmax, "Targmax", DType::int64)};
}

Tensor max_pool_grad_with_argmax(const TfNode& n) {
  const Tensor zeros = flatten(zeros_like(n.input(0)));
  return reshape(put(zeros, offsets_of(n, n.input(2)), n.input(1), 0, Combine::add), shape_of(n.input(0)));
}

Window dilated_window(const TfNode& n, int rank) {
  Window window = window_of(n, n.attr<Shape>("strides"), rank);
  if (n.has("rates")) window.dilations = spatial_entries(n, n.attr<Shape>("rates"), rank, "rates");
  return window;
}

Tensor patches(const TfNode& n) {
  const int rank = n.input(0).rank();
  const Shape kernel = spatial_entries(n, n.attr<Shape>("ksizes"), rank, "kernel sizes");
  return merge_axes(extract_patches(n.input(0), kernel, dilated_window(n, rank), 0), rank - 1, rank + 1);
}

/// Greyscale dilation: a convolution with maximum and sum in place of sum and product. The first maximum wins.
Tensor dilate(const TfNode& n, Tensor x, Tensor filter) {
  const Shape kernel = constant_integers(dims_of(with_rank(filter, 3, "the filter"), {0, 1}), "the filter's shape");
  const Tensor windows = extract_patches(with_rank(x, 4, "the input"), kernel, dilated_window(n, 4), 0);
  const Tensor inside = extract_patches(full(n.graph(), {1, dims_of(x, {1, 2}), 1}, true, DType::boolean), kernel,
                                        dilated_window(n, 4), false);
  const Tensor sums = where(inside, windows + merge_axes(filter, 0, 2), lowest_value(x.dtype()));
  return squeeze(gather_elements(sums, argmax(sums, 3, keep_dims), 3), {3});
}

Tensor dilation(const TfNode& n) { return dilate(n, n.input(0), n.input(1)); }

Tensor dilation_backprop_input(const TfNode& n) {
  return pull_back(n.input(0), n.input(2), [&](Tensor x) { return dilate(n, x, n.input(1)); });
}

Tensor dilation_backprop_filter(const TfNode& n) {
  return pull_back(n.input(1), n.input(2), [&](Tensor filter) { return dilate(n, n.input(0), filter); });
}

constexpr Lowering kPoolingOps[] = {
    {"AvgPool AvgPool3D", pool<pool_average>},
    {"AvgPoolGrad AvgPool3DGrad", avg_pool_grad},
    {"MaxPool MaxPoolV2 MaxPool3D", pool<pool_max>},
    {"MaxPoolGrad MaxPoolGradV2 MaxPool3DGrad", route_by_maxima<pool_max_grad>},
    {"MaxPoolGradGrad MaxPoolGradGradV2 MaxPool3DGradGrad", route_by_maxima<pool_at_maxima>},
    {"MaxPoolWithArgmax", max_pool_with_argmax, kAllInputs, "output argmax"},
    {"MaxPoolGradWithArgmax", max_pool_grad_with_argmax, {1}},
    {"ExtractImagePatches ExtractVolumePatches", patches},
    {"Dilation2D", dilation, kAllInputs, {}, "___c,__c"},
    {"Dilation2DBackpropInput", dilation_backprop_input},
    {"Dilation2DBackpropFilter", dilation_backprop_filter},
};

}  // namespace

Lowerings pooling_lowerings() { return kPoolingOps; }

}  // namespace regraft::tf
