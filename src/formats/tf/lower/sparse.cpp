// Arithmetic on sparse tensors, each of which is its coordinates, its values and its shape.
#include "formats/tf/lower/common.h"

namespace regraft::tf {
namespace {

using namespace ops;

struct Sparse {
  Tensor coordinates;
  Tensor values;
  Tensor shape;

  static Sparse at(const TfNode& n, int first) {
    return {with_rank(n.input(first), 2, "the coordinates"), n.input(first + 1), n.input(first + 2)};
  }

  Tensors parts() const { return {coordinates, values, identity(shape)}; }
  Tensor offsets() const { return ravel_index(checked_indices(coordinates), shape); }
  Sparse entries(Tensor chosen) const { return {take(coordinates, chosen), take(values, chosen), shape}; }
  Sparse where(Tensor is_kept) const { return entries(squeeze(argwhere(is_kept), {1})); }
  Sparse sorted() const { return entries(argsort(offsets())); }
};

/// Sums whose size is below the threshold are dropped. An entry of only one operand stays, however small.
Tensors sparse_add(const TfNode& n) {
  const Sparse a = Sparse::at(n, 0);
  const Sparse b = Sparse::at(n, 3);
  require(a.shape, all(equal(a.shape, b.shape)), "the shapes of the operands differ");
  const Sparse both{concatenate({a.coordinates, b.coordinates}), concatenate({a.values, b.values}), a.shape};
  const Unique places = unique(both.offsets(), 0, true);
  Sparse total = both.entries(places.firsts);
  total.values = put(zeros_like(total.values), places.inverse, both.values, 0, Combine::add);
  return total.where(equal(places.counts, 1) | ~(abs(total.values) < n.input(6))).parts();
}

/// The dense operand broadcasts to the sparse one, which keeps its coordinates.
template <Tensor (*Function)(const Operand&, const Operand&)>
Tensor with_dense(const TfNode& n) {
  const Sparse x = Sparse::at(n, 0);
  const Tensor dense = n.input(3);
  if (dense.rank() == 0) return Function(x.values, dense);
  const Tensor last = slice(x.coordinates, {-dense.rank()}, {kPastEnd}, {1});
  return Function(x.values, gather_nd(dense, where(equal(shape_of(dense), 1), 0, last)));
}

Tensor add_to_dense(const TfNode& n) {
  return scatter_nd(n.input(3), checked_indices(n.input(0)), n.input(1), Combine::add);
}

Tensor sparse_reduce_sum(const TfNode& n) {
  const Sparse x = Sparse::at(n, 0);
  const auto rank = static_cast<int>(constant_integer(dim_of(x.shape, 0), "the rank"));
  const Axes axes = normalize_axes(constant_integers(flatten(n.input(3)), "the axes"), rank);
  Shape is_kept(rank, 1);
  for (const int64_t axis : axes) is_kept[axis] = 0;
  const Tensor zeros = full(n.graph(), (x.shape - 1) * Array(is_kept) + 1, 0, x.values.dtype());
  const Tensor total = scatter_nd(zeros, x.coordinates * Array(is_kept), x.values, Combine::add);
  return n.attr("keep_dims", false) ? total : squeeze(total, axes);
}

Tensors sparse_concat(const TfNode& n) {
  const int count = static_cast<int>(n.inputs().size()) / 3;
  const Tensor rank = dim_of(n.input(-1), 0);
  const Tensor along = one_hot(to_indices(n.graph(), n.attr<int64_t>("concat_dim")) % rank, rank, DType::int64);
  Tensors coordinates;
  Tensor length = zeros_like(along);
  for (int i = 0; i < count; ++i) {
    coordinates.push_back(n.input(i) + length);
    length = length + along * n.input(2 * count + i);
  }
  const Tensor values = concatenate(to_operands(n.inputs_from(count, count)));
  return Sparse{concatenate(to_operands(coordinates)), values, length + (1 - along) * n.input(-1)}.sorted().parts();
}

Tensors sparse_slice(const TfNode& n) {
  const Sparse x = Sparse::at(n, 0);
  const Tensor shape = maximum(minimum(n.input(4), x.shape - n.input(3)), 0);
  const Tensor moved = x.coordinates - n.input(3);
  return Sparse{moved, x.values, shape}.where(all((moved >= 0) & (moved < shape), {1})).parts();
}

/// Over the entries of each row. They come out in order.
Tensor sparse_softmax(const TfNode& n) {
  const Sparse x = Sparse::at(n, 0).sorted();
  const Unique rows = unique(truncate_divide(x.offsets(), take(x.shape, -1)), 0, true);
  const auto over_row = [&](Tensor values, Tensor start, Combine combine) {
    return take(put(start, rows.inverse, values, 0, combine), rows.inverse);
  };
  const Tensor firsts = take(x.values, rows.firsts);
  const Tensor powers = exp(x.values - stop_gradient(over_row(x.values, firsts, Combine::maximum)));
  return powers / over_row(powers, zeros_like(firsts), Combine::add);
}

Tensors sparse_reorder(const TfNode& n) {
  const Sparse x = Sparse::at(n, 0).sorted();
  return {x.coordinates, x.values};
}

constexpr std::string_view kSparseParts = "output_indices output_values output_shape";

constexpr Lowering kSparse[] = {
    {"SparseReorder", sparse_reorder, kAllInputs, "output_indices output_values", "nr,n,r"},
    {"SparseAdd", sparse_add, {1, 4}, "sum_indices sum_values sum_shape", "nr,n,r,mr,m,r"},
    {"SparseTensorDenseAdd", add_to_dense, kAllInputs, {}, "nr,n,r"},
    {"SparseDenseCwiseAdd", with_dense<add>, kAllInputs, {}, "nr,n,r"},
    {"SparseDenseCwiseMul", with_dense<multiply>, kAllInputs, {}, "nr,n,r"},
    {"SparseDenseCwiseDiv", with_dense<truncate_divide>, kAllInputs, {}, "nr,n,r"},
    {"SparseReduceSum", sparse_reduce_sum, kAllInputs, {}, "nr,n,r"},
    {"SparseConcat", sparse_concat, kAllInputs, kSparseParts},
    {"SparseSlice", sparse_slice, kAllInputs, kSparseParts, "nr,n,r,r,r"},
    {"SparseSoftmax", sparse_softmax, kAllInputs, {}, "nr,n,r"},
};

}  // namespace

Lowerings sparse_lowerings() { return kSparse; }

}  // namespace regraft::tf
