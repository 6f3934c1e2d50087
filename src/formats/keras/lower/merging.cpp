// Layers that combine several tensors. In Keras 2 a step counts if it does in every input; in Keras 3, if in any.
#include <algorithm>

#include "formats/keras/lower/common.h"

namespace regraft::keras {
namespace {

using namespace ops;

/// A tensor of lower rank gets its new axes straight after the batch.
Tensors aligned_inputs(const Call& n) {
  Tensors xs = n.xs();
  const int rank = std::ranges::max(xs, {}, &Tensor::rank).rank();
  for (Tensor& x : xs) {
    if (x.rank() < rank) x = expand_dims(x, axis_range(1, 1 + rank - x.rank()));
  }
  return xs;
}

Tensor merged_mask(const Call& n) {
  Tensor merged;
  for (size_t i = 0; i < n.tensors("mask").size(); ++i) {
    const Tensor mask = n.mask(i);
    if (mask) merged = !merged ? identity(mask) : n.is_keras2() ? merged & mask : merged | mask;
  }
  return merged;
}

/// The mask by which Keras 3 leaves an input out of a product or an extreme, or null.
Tensor element_mask(const Call& n, size_t item) {
  return n.mask(item) && !n.is_keras2() ? expand_dims(n.mask(item), {-1}) : Tensor();
}

Tensor total(const Tensors& xs) {
  Tensor y = xs[0];
  for (size_t i = 1; i < xs.size(); ++i) y = y + xs[i];
  return y;
}

Tensors add_all(const Call& n) { return {total(aligned_inputs(n)), merged_mask(n)}; }

Tensors average(const Call& n) {
  const Tensor y = total(aligned_inputs(n));
  return {(is_float(y.dtype()) ? y : cast(y, DType::float64)) / n.xs().size(), merged_mask(n)};
}

Tensors difference(const Call& n) {
  const Tensors xs = aligned_inputs(n);
  if (xs.size() != 2) fail("expected 2 inputs, got {}", xs.size());
  return {xs[0] - xs[1], merged_mask(n)};
}

Tensors product(const Call& n) {
  const Tensors xs = aligned_inputs(n);
  Tensor y;
  bool are_all_masked = true;
  for (size_t i = 0; i < xs.size(); ++i) {
    const Tensor mask = element_mask(n, i);
    const Tensor factor = mask ? where(mask, xs[i], 1) : xs[i];
    y = y ? y * factor : factor;
    are_all_masked = are_all_masked && mask;
  }
  return {are_all_masked ? where(expand_dims(merged_mask(n), {-1}), y, 0) : y, merged_mask(n)};
}

template <Tensor (*Choose)(Tensor, Tensor)>
Tensors extreme(const Call& n) {
  const Tensors xs = aligned_inputs(n);
  Tensor y = xs[0];
  Tensor counts = element_mask(n, 0);
  for (size_t i = 1; i < xs.size(); ++i) {
    const Tensor mask = element_mask(n, i);
    const Tensor x = mask ? where(mask, xs[i], y) : xs[i];
    y = Choose(counts ? where(counts, y, x) : y, x);
    counts = counts && mask ? counts | mask : Tensor();
  }
  return {y, merged_mask(n)};
}

Tensors concatenation(const Call& n) {
  const Tensors xs = n.xs();
  const int64_t axis = n.integer("axis", -1);
  const Tensor y = concatenate({xs.begin(), xs.end()}, axis);
  if (n.output_count() == 1) return {y};
  std::vector<Operand> masks;
  for (size_t i = 0; i < xs.size(); ++i) {
    const Tensor rows = dims_between(xs[i], 0, xs[i].rank() - 1);
    Tensor mask = n.mask(i) ? n.mask(i) : full(n.graph(), rows, true, DType::boolean);
    if (mask.rank() == xs[i].rank()) mask = n.is_keras2() ? all(mask, {-1}) : any(mask, {-1});
    masks.emplace_back(expand_dims(mask, {-1}));
  }
  return {y, n.is_keras2() ? all(concatenate(masks, axis), {-1}) : any(concatenate(masks, axis), {-1})};
}

/// For each sample, contracts one axis of the first input with one of the second.
Tensor dot(const Call& n) {
  const Shape axes = n.repeated("axes", 2);
  const auto as_rows = [&](size_t item) {
    const Tensor x = n.x(item);
    if (wrap_axis(axes[item], x.rank()) == 0) fail("it cannot contract the batch axis");
    const Tensor rows = moveaxis(x, axes[item], -1);
    return n.flag("normalize") ? l2_normalize(rows, {-1}, n.is_keras2() ? 1e-12 : 1e-14) : rows;
  };
  const Tensor a = as_rows(0);
  const Tensor b = as_rows(1);
  const Tensor y =
      matrix_product(merge_axes(a, 1, a.rank() - 1), merge_axes(b, 1, b.rank() - 1), {.transpose_b = true});
  if (a.rank() == 2 && b.rank() == 2) return squeeze(y, {1});
  return reshape(y, {dims_between(a, 0, a.rank() - 1), dims_between(b, 1, b.rank() - 1)});
}

MaskFlow merges_masks(const Config& config, Masks masks) {
  return {.is_read = true, .is_made = config.is_keras2() ? masks.any : masks.all};
}

constexpr Lowering kMergingLayers[] = {
    {"Add", add_all, "", merges_masks},
    {"Average", average, "", merges_masks},
    {"Subtract", difference, "", merges_masks},
    {"Multiply", product, "", merges_masks},
    {"Maximum", extreme<first_maximum>, "", merges_masks},
    {"Minimum", extreme<first_minimum>, "", merges_masks},
    {"Concatenate", concatenation, "axis", remakes_mask},
    {"Dot", dot, "axes normalize"},
};

}  // namespace

Lowerings merging_layers() { return kMergingLayers; }

}  // namespace regraft::keras
