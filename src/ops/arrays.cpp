#include "ops/arrays.h"

#include "ops/all.h"
#include "ops/cases.h"
#include "ops/operands.h"
#include "ops/surrogate.h"

namespace regraft::ops {
namespace {

/// The stable order of a matrix's rows, as in a dictionary.
Tensor order_of_rows(Tensor rows) {
  if (rows->type().dim(1) == 1) return argsort(squeeze(rows, {1}));
  const Tensor columns = dim_of(rows, 1);
  return repeat(columns, {iota(dim_of(rows, 0))}, [&](Tensor iteration, const Tensors& order) -> Tensors {
    return {take(order[0], argsort(take(take(rows, columns - 1 - iteration, 1), order[0])))};
  })[0];
}

}  // namespace

Tensor flatten(Tensor x) { return x.rank() == 1 ? x : merge_axes(x, 0, x.rank()); }

Tensor reverse_axes(Tensor x) {
  const Axes axes = axis_range(0, x.rank());
  return transpose(x, {axes.rbegin(), axes.rend()});
}

Tensor squeeze_all(Tensor x) {
  Axes ones;
  Axes open;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const Tensor is_one = equal(dim_of(x, axis), 1);
    if (!is_one->known()) open.push_back(axis);
    if (is_one->known() && is_one->known().values<bool>()[0]) ones.push_back(axis);
  }
  const int64_t more = open.empty() ? 0
                                    : coincidence_of(sum(equal(dims_of(x, open), 1)), std::ssize(open) + 1,
                                                     "without axes to squeeze, whether a size is 1");
  if (more == std::ssize(open)) ones.insert(ones.end(), open.begin(), open.end());
  if (more == 0 || more == std::ssize(open)) return squeeze(x, ones);
  const Tensor sizes = shape_of(x);
  return reshape(x, reshape(compress(sizes, not_equal(sizes, 1)), {x.rank() - std::ssize(ones) - more}));
}

Tensors split_with_rest(Tensor x, Tensor lengths, int64_t axis) {
  return split_sizes(x, where(equal(lengths, -1), dim_of(x, axis) - (sum(lengths) + 1), lengths), axis);
}

Tensor repeat_each(Tensor x, const Operand& times, int64_t axis, Tensor length) {
  const Tensor positions = iota(length ? length : dim_of(x, axis) * times);
  return take(x, truncate_divide(positions, maximum(to_indices(graph_of(x), times), 1)), axis);
}

Tensor pad_axes(Tensor x, const Axes& axes, const Sizes& before, const Sizes& after, const Operand& value,
                PadMode mode) {
  normalize_axes(axes, x.rank());
  const auto on_all_axes = [&](const Sizes& sizes) {
    const Tensor given = to_vector(graph_of(x), sizes);
    merge_dims(given->type().dim(0), axes.size(), "the numbers of paddings and of axes");
    std::vector<Operand> entries(x.rank(), 0);
    for (size_t i = 0; i < axes.size(); ++i) entries[wrap_axis(axes[i], x.rank())] = take(given, i);
    return Sizes(entries);
  };
  return pad(x, on_all_axes(before), on_all_axes(after), mode, value);
}

Tensor reverse_sequence(Tensor x, Tensor lengths, int64_t batch_axis, int64_t time_axis) {
  Axes order = all_but({batch_axis, time_axis}, x.rank());
  order.insert(order.begin(), {wrap_axis(batch_axis, x.rank()), wrap_axis(time_axis, x.rank())});
  x = transpose(x, order);
  lengths = reshape(lengths, {dim_of(x, 0), 1});
  const Tensor time = iota(dim_of(x, 1));
  const Tensor sources = where(time < lengths, lengths - 1 - time, time);
  return transpose(gather_nd(x, expand_dims(sources, {2}), 1), inverse_permutation(order));
}

Tensor compress(Tensor x, Tensor mask) { return take(x, squeeze(argwhere(mask), {1})); }

Tensor occurrences(Tensor ids, Tensor count) {
  return put(full(graph_of(ids), {count}, 0, DType::int64), ids, ones_like(ids), 0, Combine::add);
}

Unique unique(Tensor x, int64_t axis, bool sorted) {
  const Tensor rows = flatten_2d(moveaxis(x, axis, 0), 1);
  const Tensor order = order_of_rows(rows);
  const Tensor ordered = take(rows, order);
  const Tensor positions = iota(dim_of(rows, 0));
  const Tensor starts_run = equal(positions, 0) | any(not_equal(ordered, shift_in(ordered, 0, false, 0)), {1});
  // The sort is stable, so a run starts with the first appearance of its value.
  Tensor firsts = compress(order, starts_run);
  Tensor inverse = put(positions, order, cumsum(starts_run, 0) - 1, 0, Combine::replace);
  if (!sorted) {
    const Tensor first_appearance = take(firsts, inverse);
    const Tensor is_first = equal(first_appearance, positions);
    firsts = compress(positions, is_first);
    inverse = take(cumsum(is_first, 0) - 1, first_appearance);
  }
  return {take(x, firsts, axis), firsts, inverse, occurrences(inverse, dim_of(firsts, 0))};
}

Tensor first_maximum(Tensor a, Tensor b) { return differentiate_as(maximum(a, b), where(a >= b, a, b)); }
Tensor first_minimum(Tensor a, Tensor b) { return differentiate_as(minimum(a, b), where(a <= b, a, b)); }

Tensor safe_power(Tensor base, Tensor exponent) {
  const Tensor value = power(base, exponent);
  if (!is_float(base.dtype()) || exponent->known()) return value;
  // Each side gets a harmless base where the other applies, since in forward mode a zero tangent meets its logarithm.
  const Tensor positive = base > 0;
  const Tensor rest = power(where(positive, 1, base), stop_gradient(exponent));
  return differentiate_as(value, where(positive, power(where(positive, base, 1), exponent), rest));
}

Tensor divide_unless(Tensor vanishes, Tensor a, Tensor b) { return where(vanishes, 0, a / where(vanishes, 1, b)); }

Tensor select_rows(Tensor condition, Tensor if_true, Tensor if_false) {
  if (condition.rank() == 1)
    merge_dims(condition->type().dim(0), if_true->type().dim(0), "the numbers of conditions and of rows");
  return where(extend_to_rank(condition, if_true.rank()), if_true, if_false);
}

}  // namespace regraft::ops
