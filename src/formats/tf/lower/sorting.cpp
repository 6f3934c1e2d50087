// Ranking, searching and sets.
#include "formats/tf/lower/common.h"
#include "formats/tf/lower/derivatives.h"

namespace regraft::tf {
namespace {

using namespace ops;

/// The results are sorted whatever the attribute `sorted` says, which leaves the order open.
Tensors largest(const TfNode& n) {
  const Operand k = n.op() == "TopK" ? Operand(n.attr<int64_t>("k")) : scalar_index(n.input(1));
  const auto [values, indices] = top_k(n.input(0), k);
  return {values, as_index_type(n, indices, "index_type")};
}

/// Exactly, as TensorFlow does on a CPU.
Tensors approximately_largest(const TfNode& n) {
  const int64_t axis = n.attr("reduction_dimension", -1);
  const Tensor indices = arg_top(n.input(0), n.attr<int64_t>("k"), axis, n.attr("is_max_k", true));
  return {gather_elements(n.input(0), indices, axis), cast(indices, DType::int32)};
}

/// Equal elements share the gradient.
Tensor nth_element(const TfNode& n) {
  const Tensor x = n.input(0);
  const Tensor position = checked_indices(scalar_index(n.input(1)));
  const Tensor best = arg_top(x, position + 1, -1, n.attr("reverse", false));
  const Tensor value = gather_elements(x, expand_dims(take(best, position, -1), {-1}), -1);
  const Tensor ties = equal(x, value);
  return differentiate_as(squeeze(value, {-1}), sum(where(ties, x, 0), {-1}) / sum(ties, {-1}));
}

/// False for a target that is out of range, and for a row that is not finite.
Tensor in_top_k(const TfNode& n) {
  const Tensor predictions = with_rank(n.input(0), 2, "the predictions");
  const Tensor targets = reshape(to_indices(n.graph(), n.input(1)), {dim_of(predictions, 0), 1});
  const Operand k = n.op() == "InTopK" ? Operand(n.attr<int64_t>("k")) : scalar_index(n.input(2));
  const Tensor in_range = clip(targets, 0, dim_of(predictions, 1) - 1);
  const Tensor better = sum(predictions > gather_elements(predictions, in_range, 1), {1});
  return (better < k) & all(isfinite(predictions) & equal(targets, in_range), {1});
}

template <bool AfterTies>
Tensor search_sorted(const TfNode& n) {
  return as_index_type(n, insertion_points(with_rank(n.input(0), 2, "the sorted input"), n.input(1), AfterTies),
                       "out_type");
}

Tensor bucketize(const TfNode& n) {
  const Tensor boundaries = constant(n.graph(), Array(n.attr<std::vector<double>>("boundaries")));
  // Counted this way round, NaN lands in the last bucket.
  return cast(sum(~(expand_dims(n.input(0), {-1}) < cast(boundaries, DType::float32)), {-1}), DType::int32);
}

Tensors distinct_elements(const TfNode& n) {
  const Tensor x = n.input(0);
  if (x.rank() != 1) unsupported("only the distinct elements of a vector are supported, got {}", x->type());
  if (n.inputs().size() > 1) normalize_axes(constant_integers(n.input(1), "the axis"), 1);
  const Unique found = unique(x, 0, false);
  Tensors outputs{found.values, as_index_type(n, found.inverse, "out_idx"), as_index_type(n, found.counts, "out_idx")};
  outputs.resize(n.output_count());
  return outputs;
}

/// Whether each element of `x` occurs in the same row of `set`.
Tensor is_member(Tensor x, Tensor set) { return any(equal(expand_dims(x, {-1}), expand_dims(set, {-2})), {-1}); }

Tensors list_diff(const TfNode& n) {
  const Tensor x = with_rank(n.input(0), 1, "the list");
  const Tensor kept = squeeze(argwhere(~is_member(x, n.input(1))), {1});
  return {take(x, kept), as_index_type(n, kept, "out_idx")};
}

/// Each row is a set, and the result is a sparse tensor. TensorFlow's losses check their weights with this.
Tensors set_operation(const TfNode& n) {
  const Tensor candidates = sort(concatenate({n.input(0), n.input(1)}, -1));
  const Tensor a = is_member(candidates, n.input(0));
  const Tensor b = is_member(candidates, n.input(1));
  n.attr<std::string>("set_operation");  // It has no default.
  const auto belongs =
      n.choice<Tensor>("set_operation", {{"a-b", a & ~b}, {"b-a", b & ~a}, {"intersection", a & b}, {"union", a | b}});
  const Tensor is_new =
      not_equal(candidates, shift_in(candidates, -1, false, 0)) | equal(iota_along(candidates, -1), 0);
  return pack_rows_sparsely(candidates, is_new & belongs);
}

constexpr Lowering kSorting[] = {
    {"TopK TopKV2", largest, kAllInputs, "values indices"},
    {"ApproxTopK", approximately_largest, kAllInputs, "values indices"},
    {"NthElement", nth_element},
    {"InTopK InTopKV2", in_top_k},
    {"LowerBound", search_sorted<false>},
    {"UpperBound", search_sorted<true>},
    {"Bucketize", bucketize},
    {"Unique UniqueV2", distinct_elements, kAllInputs, "y idx"},
    {"UniqueWithCounts UniqueWithCountsV2", distinct_elements, kAllInputs, "y idx count"},
    {"ListDiff", list_diff, {0}, "out idx"},
    {"DenseToDenseSetOperation", set_operation, kNoInputs, "result_indices result_values result_shape"},
};

}  // namespace

Lowerings sorting_lowerings() { return kSorting; }

}  // namespace regraft::tf
