// Ragged and sparse tensors, which a graph holds as a few dense ones.
#include "formats/tf/lower/ragged.h"

#include "formats/tf/lower/derivatives.h"
#include "nn/ctc.h"

namespace regraft::tf {
namespace {

using namespace ops;

Tensors ragged_range(const TfNode& n) {
  const Tensor shape = shape_of(flatten(n.input(0) + n.input(1) + n.input(2)));
  const Tensor starts = broadcast_to(n.input(0), shape);
  const Tensor steps = broadcast_to(n.input(2), shape);
  require(steps, all(not_equal(steps, 0)), "the step of a range cannot be zero");
  const Tensor span = n.input(1) - starts;
  const Tensor lengths = is_float(span.dtype()) ? ceil(span / steps) : -floor_divide(-span, steps);
  const Rows rows = Rows::from_lengths(maximum(cast(lengths, DType::int64), 0));
  return {as_index_type(n, rows.splits(), "Tsplits", DType::int64),
          take(starts, rows.ids()) + cast(rows.places(), steps.dtype()) * take(steps, rows.ids())};
}

/// The inputs are the splits of each ragged axis, the values and the indices.
Tensors ragged_gather(const TfNode& n) {
  const Tensor indices = checked_indices(n.input(-1));
  Tensors outputs;
  for (int axis = 1; axis < indices.rank(); ++axis) {
    outputs.push_back(iota(count_over(indices, axis_range(0, axis)) + 1) * dim_of(indices, axis));
  }
  Tensor chosen = flatten(indices);
  for (const Tensor splits : n.inputs_from(0, 2)) {
    const Rows all_rows = Rows::from_splits(splits);
    const Rows rows = Rows::from_lengths(take(all_rows.lengths(), chosen));
    // A scalar index removes the outermost axis.
    if (indices.rank() > 0 || splits != n.input(0)) outputs.push_back(rows.splits());
    chosen = rows.positions_from(take(all_rows.splits(), chosen));
  }
  for (Tensor& splits : outputs) splits = cast(splits, n.input(0).dtype());
  outputs.push_back(take(n.input(-2), chosen));
  return outputs;
}

/// A ragged tensor's items as coordinates in the smallest dense one that holds them.
struct Bounded {
  Tensor coordinates;
  Tensor shape;
};

Bounded bound(const std::vector<Rows>& axes) {
  if (axes.empty()) fail("expected at least one ragged axis");
  Bounded result{expand_dims(iota(axes[0].count()), {1}), expand_dims(axes[0].count(), {0})};
  for (const Rows& rows : axes) {
    result.coordinates = concatenate({take(result.coordinates, rows.ids()), expand_dims(rows.places(), {1})}, 1);
    result.shape = to_vector(graph_of(result.shape), {result.shape, rows.longest()});
  }
  return result;
}

Tensors ragged_to_sparse(const TfNode& n) {
  std::vector<Rows> axes;
  for (const Tensor splits : n.inputs_from(0, 1)) axes.push_back(Rows::from_splits(splits));
  const auto [outer, shape] = bound(axes);
  const Tensor values = n.input(-1);
  const Tensor every = argwhere(full(n.graph(), shape_of(values), true, DType::boolean));
  return {concatenate({take(outer, take(every, 0, 1)), slice(every, {1}, {kPastEnd}, {1})}, 1), flatten(values),
          to_vector(n.graph(), {shape, dims_between(values, 1, values.rank())})};
}

std::vector<Rows> partitions_of(const TfNode& n) {
  const auto kinds = n.attr<std::vector<std::string>>("row_partition_types");
  std::vector<Rows> axes;
  Tensor count;
  for (int i = 0; i < std::ssize(kinds); ++i) {
    const Tensor partition = n.input(3 + i);
    if (kinds[i] == "FIRST_DIM_SIZE") {
      count = scalar_index(partition);
      continue;
    }
    if (kinds[i] != "ROW_SPLITS" && (kinds[i] != "VALUE_ROWIDS" || !count)) {
      unsupported("the row partition {} is not supported here", quote(kinds[i]));
    }
    axes.push_back(kinds[i] == "ROW_SPLITS" ? Rows::from_splits(partition) : Rows::from_ids(partition, count));
    count = axes.back().item_count();
  }
  return axes;
}

/// The inputs are the shape, the values, the filling and the partitions. A size of -1 is as large as it has to be.
Tensor ragged_to_dense(const TfNode& n) {
  const Tensor values = n.input(1);
  const auto [coordinates, outer] = bound(partitions_of(n));
  const Tensor least = to_vector(n.graph(), {outer, dims_between(values, 1, values.rank())});
  const Tensor asked = to_indices(graph_of(values), n.input(0));
  const Tensor shape = where(asked < 0, least, asked);
  const auto resized = [&](Tensor x) { return pad(x, zeros_like(least), shape - least); };
  const auto scattered = [&, coordinates = coordinates](Tensor items) {
    return resized(scatter_nd(full(n.graph(), least, 0, items.dtype()), coordinates, items, Combine::replace));
  };
  return where(scattered(full(n.graph(), shape_of(values), true, DType::boolean)), scattered(values), n.input(2));
}

Tensors sparse_reshape(const TfNode& n) {
  const Tensor asked = n.input(2);
  const Tensor total = prod(n.input(1));
  const Tensor shape = where(asked < 0, truncate_divide(total, maximum(abs(prod(asked)), 1)), asked);
  require(shape, equal(prod(shape), total) & (sum(asked < 0) <= 1), "the new shape has another number of elements");
  const Tensor offsets = sum(n.input(0) * running_product(n.input(1), 0, true, true), {1}, keep_dims);
  return {truncate_divide(offsets, running_product(shape, 0, true, true)) % shape, shape};
}

/// Gives each row without entries one, in its first column. The rows come out in order.
Tensors fill_empty_rows(const TfNode& n) {
  const Tensor coordinates = with_rank(n.input(0), 2, "the coordinates");
  const Tensor is_empty = equal(occurrences(checked_indices(take(coordinates, 0, 1)), take(n.input(2), 0)), 0);
  const Tensor added = pad(argwhere(is_empty), {0, 0}, {0, dim_of(coordinates, 1) - 1});
  const Tensor joined = concatenate({coordinates, added});
  const Tensor values = concatenate({n.input(1), broadcast_to(n.input(3), dims_of(added, {0}))});
  const Tensor order = argsort(take(joined, 0, 1));
  return {take(joined, order), take(values, order), is_empty,
          slice(argsort(order), {0}, {dim_of(coordinates, 0)}, {0})};
}

Tensors fill_empty_rows_grad(const TfNode& n) {
  const Tensor places = checked_indices(n.input(0));
  const Tensor grad = n.input(1);
  return {take(grad, places), sum(where(occurrences(places, dim_of(grad, 0)) > 0, 0, grad))};
}

/// The likeliest class at each step of [steps, batch, classes], less blanks and repeats, as a sparse tensor.
Tensors ctc_greedy_decoder(const TfNode& n) {
  const Tensor logits = swapaxes(with_rank(n.input(0), 3, "the logits"), 0, 1);
  const Tensor lengths = reshape(n.input(1), {dim_of(logits, 0), 1});
  require(logits, all(lengths <= dim_of(logits, 1)), "a sequence is longer than the logits");
  const Tensor within = iota(dim_of(logits, 1)) < lengths;
  const Tensor labels = argmax(logits, 2);
  Tensor kept = within & not_equal(labels, n.attr("blank_index", -1) % dim_of(logits, 2));
  if (n.attr("merge_repeated", false)) kept = kept & not_equal(labels, shift_in(labels, 1, false, -1));
  Tensors outputs = pack_rows_sparsely(labels, kept);
  outputs.push_back(-sum(where(within, max(logits, {2}), 0), {1}, keep_dims));
  return outputs;
}

/// (logits, the coordinates and the values of sparse labels, the steps of each example). Gives the gradient too.
Tensors ctc_loss_and_gradient(const TfNode& n) {
  const Tensor logits = with_rank(n.input(0), 3, "the logits");
  const Tensor classes = dim_of(logits, 2);
  const bool is_blank_last = n.op() == "CTCLoss";
  Tensor examples = take(n.input(1), 0, 1);
  Tensor labels = checked_indices(n.input(2));
  require(labels, all(shift_in(examples, 0, false, 0) <= examples), "the labels are not in the order of the examples");
  // What is no class pads an example's labels.
  Tensor kept = labels < classes - int{is_blank_last};
  const Tensor continues = equal(examples, shift_in(examples, 0, false, -1));
  require(labels, ~any(kept & continues & ~shift_in(kept, 0, false, true)), "a label is not one of the classes");
  if (n.attr("preprocess_collapse_repeated", false))
    kept = kept & ~(continues & equal(labels, shift_in(labels, 0, false, -1)));
  examples = compress(examples, kept);
  const Rows rows = Rows::from_ids(examples, dim_of(logits, 1));
  labels = scatter_nd(full(n.graph(), {dim_of(logits, 1), rows.longest()}, 0, DType::int64),
                      stack({examples, iota(dim_of(examples, 0)) - take(rows.splits(), examples)}, 1),
                      compress(labels, kept), Combine::replace);

  const Tensor steps = to_indices(n.graph(), n.input(3));
  const Tensor counts = (steps > 0) & (rows.lengths() <= steps);
  if (!n.attr("ignore_longer_outputs_than_inputs", false))
    require(steps, all(counts | equal(steps, 0)), "an example has more labels than steps");
  const CtcTargets targets{labels, rows.lengths(), steps, is_blank_last ? classes - 1 : zeros_like(classes),
                           n.attr("ctc_merge_repeated", true)};
  const auto loss = [&](Tensor x) { return where(counts, ctc_loss(x, targets), 0); };
  const Tensor losses = loss(logits);
  return {losses, pull_back(logits, ones_like(losses), loss)};
}

constexpr Lowering kRagged[] = {
    {"RaggedRange", ragged_range, kNoInputs, "rt_nested_splits rt_dense_values"},
    {"RaggedGather", ragged_gather, kAllInputs, "output_nested_splits*OUTPUT_RAGGED_RANK output_dense_values"},
    {"RaggedTensorToSparse", ragged_to_sparse, kAllInputs, "sparse_indices sparse_values sparse_dense_shape"},
    {"RaggedTensorToTensor", ragged_to_dense},
    {"SparseReshape", sparse_reshape, kNoInputs, "output_indices output_shape", "_r,r"},
    {"SparseFillEmptyRows", fill_empty_rows, kAllInputs,
     "output_indices output_values empty_row_indicator reverse_index_map", "nr,n,r"},
    {"SparseFillEmptyRowsGrad", fill_empty_rows_grad, kAllInputs, "d_values d_default_value"},
    {"CTCGreedyDecoder", ctc_greedy_decoder, kAllInputs,
     "decoded_indices decoded_values decoded_shape log_probability"},
    {"CTCLoss CTCLossV2", ctc_loss_and_gradient, {0}, "loss gradient", "_b_,n_,n,b"},
};

}  // namespace

Rows Rows::from_splits(Tensor splits) {
  splits = to_indices(graph_of(splits), with_rank(splits, 1, "the row splits"));
  const Tensor ascends = all(shift_in(splits, 0, false, 0) <= splits);
  return Rows(require(splits, ascends & equal(take(splits, 0), 0), "the row splits must ascend from 0"));
}

Rows Rows::from_lengths(Tensor lengths) { return Rows(pad(cumsum(lengths, 0), {1}, {0})); }
Rows Rows::from_ids(Tensor ids, Tensor count) { return from_lengths(occurrences(checked_indices(ids), count)); }

Tensor Rows::count() const { return dim_of(splits_, 0) - 1; }
Tensor Rows::item_count() const { return take(splits_, -1); }
Tensor Rows::starts() const { return slice(splits_, {0}, {-1}, {0}); }
Tensor Rows::lengths() const { return slice(splits_, {1}, {kPastEnd}, {0}) - starts(); }
Tensor Rows::longest() const { return maximum(max(lengths()), 0); }

Tensor Rows::ids() const { return slice(cumsum(occurrences(splits_, item_count() + 1), 0), {0}, {-1}, {0}) - 1; }
Tensor Rows::places() const { return iota(item_count()) - take(splits_, ids()); }
Tensor Rows::positions_from(Tensor starts) const { return take(starts, ids()) + places(); }
Rows Rows::through(const Rows& inner) const { return Rows(take(inner.splits_, splits_)); }

Lowerings ragged_lowerings() { return kRagged; }

}  // namespace regraft::tf
