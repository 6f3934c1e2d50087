// Reductions over groups of rows, and counting.
#include "formats/tf/lower/common.h"
#include "formats/tf/lower/derivatives.h"
#include "formats/tf/lower/ragged.h"
#include "nn/indexing.h"

namespace regraft::tf {
namespace {

using namespace ops;

/// How many rows each segment has, shaped to broadcast against the result.
Tensor segment_sizes(Tensor ids, Tensor count, int rank) {
  return extend_to_rank(reduce_segments(ones_like(ids), ids, count, Combine::add), rank);
}

Tensor sorted_ids(Tensor ids) {
  ids = to_indices(graph_of(ids), with_rank(ids, 1, "the segment ids"));
  return require(ids, all(shift_in(ids, 0, false, 0) <= ids), "the segment ids must be sorted and not negative");
}

template <Combine How>
Tensor unsorted_segments(const TfNode& n) {
  return reduce_segments(n.input(0), n.input(1), scalar_index(n.input(2)), How);
}

template <Combine How>
Tensor counted_segments(const TfNode& n) {
  return reduce_segments(n.input(0), sorted_ids(n.input(1)), scalar_index(n.input(2)), How);
}

template <Combine How>
Tensor sorted_segments(const TfNode& n) {
  const Tensor ids = sorted_ids(n.input(1));
  const Tensor count = count_of_ids(ids);
  const Tensor reduced = reduce_segments(n.input(0), ids, count, How);
  if (How == Combine::add || How == Combine::multiply) return reduced;
  // In the ops that are not told the count, the extreme of no rows is 0.
  return where(segment_sizes(ids, count, reduced.rank()) > 0, reduced, 0);
}

enum class Scaling : uint8_t { none, mean, sqrt_n };

Tensor scaled_segment_sum(Tensor data, Tensor ids, Tensor count, Scaling scaling) {
  const Tensor total = reduce_segments(data, ids, count, Combine::add);
  if (scaling == Scaling::none) return total;
  const Tensor sizes = cast(maximum(segment_sizes(ids, count, total.rank()), 1), total.dtype());
  return truncate_divide(total, scaling == Scaling::mean ? sizes : sqrt(sizes));
}

Tensor segment_mean(const TfNode& n) {
  const Tensor ids = sorted_ids(n.input(1));
  return scaled_segment_sum(n.input(0), ids, count_of_ids(ids), Scaling::mean);
}

/// Reduces the rows that input 1 picks. A fourth input is the number of segments.
template <Scaling How>
Tensor sparse_segments(const TfNode& n) {
  const Tensor ids = sorted_ids(n.input(2));
  const Tensor count = n.inputs().size() > 3 ? scalar_index(n.input(3)) : count_of_ids(ids);
  return scaled_segment_sum(take(n.input(0), checked_indices(n.input(1))), ids, count, How);
}

template <Scaling How>
Tensor sparse_segments_grad(const TfNode& n) {
  const Tensor grad = n.input(0);
  return pull_back_linear({scalar_index(n.input(3)), dims_between(grad, 1, grad.rank())}, grad, [&](Tensor data) {
    return scaled_segment_sum(take(data, checked_indices(n.input(1))), n.input(2), dim_of(grad, 0), How);
  });
}

/// For each bin, the total weight of the values that equal its number. No weights at all stand for ones.
Tensor count_bins(Tensor bins, Tensor count, Tensor weights) {
  const Tensor flat = flatten(weights);
  const Tensor padded =
      pad(flat, {0}, {where(equal(dim_of(flat, 0), 0), prod(shape_of(bins)), 0)}, PadMode::constant, 1);
  return reduce_segments(padded, flatten(bins), count, Combine::add);
}

/// The last inputs are the number of bins, from which on values are left out, and the weights. If the values have
/// `rows`, each is counted apart.
Tensor count_values(const TfNode& n, Tensor values, Tensor rows = {}, Tensor row_count = {}) {
  values = checked_indices(values);
  const Tensor size = scalar_index(n.input(-2));
  const Tensor bins = where(values < size, rows ? values + rows * size : values, -1);
  const Tensor shape = rows ? stack({row_count, size}) : stack({size});
  if (!n.attr("binary_output", false)) return reshape(count_bins(bins, prod(shape), n.input(-1)), shape);
  return cast(reshape(segment_sizes(bins, prod(shape), 1), shape) > 0, n.input(-1).dtype());
}

Tensor bincount(const TfNode& n) {
  const Tensor x = n.input(0);
  return n.op() == "DenseBincount" && x.rank() == 2 ? count_values(n, x, iota_along(x, 0), dim_of(x, 0))
                                                    : count_values(n, x);
}

Tensor sparse_bincount(const TfNode& n) {
  if (constant_integer(dim_of(n.input(2), 0), "the rank") == 1) return count_values(n, n.input(1));
  return count_values(n, n.input(1), take(n.input(0), 0, 1), take(n.input(2), 0));
}

Tensor ragged_bincount(const TfNode& n) {
  const Rows rows = Rows::from_splits(n.input(0));
  return count_values(n, n.input(1), rows.ids(), rows.count());
}

Tensor histogram_fixed_width(const TfNode& n) {
  const Tensor count = scalar_index(n.input(2));
  const Tensor low = take(n.input(1), 0);
  const Tensor span = cast(take(n.input(1), 1) - low, DType::float64);
  require(span, (span > 0) & (count > 0), "a histogram needs a range that increases and at least one bin");
  const Tensor position = cast(maximum(n.input(0), low) - low, DType::float64) / (span / count);
  return as_index_type(n, segment_sizes(minimum(cast(position, DType::int64), count - 1), count, 1), "dtype");
}

constexpr Lowering kSegments[] = {
    {"UnsortedSegmentSum", unsorted_segments<Combine::add>},
    {"UnsortedSegmentProd", unsorted_segments<Combine::multiply>},
    {"UnsortedSegmentMax", unsorted_segments<Combine::maximum>},
    {"UnsortedSegmentMin", unsorted_segments<Combine::minimum>},
    {"SegmentSum", sorted_segments<Combine::add>},
    {"SegmentProd", sorted_segments<Combine::multiply>},
    {"SegmentMax", sorted_segments<Combine::maximum>},
    {"SegmentMin", sorted_segments<Combine::minimum>},
    {"SegmentMean", segment_mean},
    {"SegmentSumV2", counted_segments<Combine::add>},
    {"SegmentProdV2", counted_segments<Combine::multiply>},
    {"SegmentMaxV2", counted_segments<Combine::maximum>},
    {"SegmentMinV2", counted_segments<Combine::minimum>},
    {"SparseSegmentSum SparseSegmentSumWithNumSegments", sparse_segments<Scaling::none>},
    {"SparseSegmentMean SparseSegmentMeanWithNumSegments", sparse_segments<Scaling::mean>},
    {"SparseSegmentSqrtN SparseSegmentSqrtNWithNumSegments", sparse_segments<Scaling::sqrt_n>},
    {"SparseSegmentSumGrad", sparse_segments_grad<Scaling::none>},
    {"SparseSegmentMeanGrad", sparse_segments_grad<Scaling::mean>},
    {"SparseSegmentSqrtNGrad", sparse_segments_grad<Scaling::sqrt_n>},
    {"Bincount DenseBincount", bincount},
    {"SparseBincount", sparse_bincount},
    {"RaggedBincount", ragged_bincount},
    {"HistogramFixedWidth", histogram_fixed_width},
};

}  // namespace

Lowerings segment_lowerings() { return kSegments; }

}  // namespace regraft::tf
