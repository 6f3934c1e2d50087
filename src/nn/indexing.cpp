#include "nn/indexing.h"

#include <algorithm>
#include <bit>

#include "nn/axes.h"
#include "ops/all.h"
#include "ops/operands.h"

namespace regraft::ops {
namespace {

/// A step of 1 stands for each that is only known in the run.
Shape known_steps(Tensor strides) {
  if (!is_open(strides)) return constant_integers(strides, "the strides");
  Shape steps(strides->type().dim(0).size(), 1);
  for (size_t i = 0; i < steps.size(); ++i) {
    if (const Tensor step = take(strides, i); step->known()) steps[i] = step->known().to_integers()[0];
  }
  return steps;
}

/// The axis that a subscript applies to.
int64_t axis_of_subscript(int64_t position, int64_t count, const SliceMasks& masks) {
  const auto axes_between = [&](int64_t first, int64_t end) {
    int64_t axes = 0;
    for (int64_t i = first; i < end; ++i) axes += i < 32 && (masks.new_axis >> i & 1) != 0 ? 0 : 1;
    return axes;
  };
  const bool follows_ellipsis =
      masks.ellipsis != 0 && std::countr_zero(static_cast<uint64_t>(masks.ellipsis)) < position;
  return follows_ellipsis ? -axes_between(position, count) : axes_between(0, position);
}

/// What an empty segment gives.
Array neutral_value(Combine combine, DType dtype) {
  if (combine == Combine::maximum) return lowest_value(dtype);
  if (combine == Combine::minimum) return highest_value(dtype);
  return Array::scalar(combine == Combine::multiply ? 1 : 0);
}

}  // namespace

Tensor slice_block(Tensor x, Tensor begin, Tensor size) {
  begin = to_vector(graph_of(x), begin);
  const Tensor asked = to_vector(graph_of(x), size);
  merge_dims(begin->type().dim(0), asked->type().dim(0), "the lengths of `begin` and `size`");
  size = where(equal(asked, -1), shape_of(x) - begin, asked);
  require(x, all((begin >= 0) & (size >= 0) & (begin + size <= shape_of(x))), "the slice reaches outside its input");
  const Tensor block = slice(x, begin, begin + size, axis_range(0, x.rank()));
  // A block that moves, as in a loop, still has a known size.
  return block->type().is_static() ? block : reshape(block, size);
}

Tensor strided_slice(Tensor x, Tensor begin, Tensor end, Tensor strides, const SliceMasks& masks) {
  const Shape steps = known_steps(strides);
  for (const Tensor bounds : {begin, end})
    merge_dims(with_rank(bounds, 1, "the bounds")->type().dim(0), steps.size(), "the numbers of bounds and strides");
  std::vector<Subscript> subscripts;
  for (int64_t i = 0; i < std::ssize(steps); ++i) {
    const auto masked = [&](int64_t mask) { return i < 32 && (mask >> i & 1) != 0; };
    const auto bound = [&](Tensor bounds, int64_t mask) {
      return masked(mask) ? std::nullopt : std::optional<Operand>(take(bounds, i));
    };
    if (masked(masks.ellipsis)) {
      subscripts.emplace_back(Ellipsis{});
    } else if (masked(masks.new_axis)) {
      subscripts.emplace_back(NewAxis{});
    } else if (masked(masks.shrink_axis)) {
      subscripts.emplace_back(Operand(take(begin, i)));
    } else if (!strides->known() && is_open(take(strides, i))) {
      x = take_range(x, axis_of_subscript(i, std::ssize(steps), masks),
                     masked(masks.open_begin) ? Tensor() : take(begin, i),
                     masked(masks.open_end) ? Tensor() : take(end, i), take(strides, i));
      subscripts.emplace_back(Slice{});
    } else {
      subscripts.emplace_back(Slice{bound(begin, masks.open_begin), bound(end, masks.open_end), steps[i]});
    }
  }
  return index(x, subscripts);
}

Margins margins_of(Tensor paddings) {
  merge_dims(with_rank(paddings, 2, "the paddings")->type().dim(1), 2, "the columns of the paddings");
  const Tensor pairs = to_indices(graph_of(paddings), paddings);
  require(pairs, all(pairs >= 0), "a padding is negative");
  return {take(pairs, 0, 1), take(pairs, 1, 1)};
}

Tensor gather_batches(Tensor x, Tensor indices, int64_t axis, int64_t batch_dims) {
  if (batch_dims == 0) return take(x, checked_indices(indices), axis);
  axis = wrap_axis(axis, x.rank());
  if (batch_dims < 0 || batch_dims > std::min<int64_t>(axis, indices.rank())) {
    fail("cannot gather along axis {} of {} by {} with {} batch axes", axis, x->type(), indices->type(), batch_dims);
  }
  require(x, all(equal(dims_between(x, 0, batch_dims), dims_between(indices, 0, batch_dims))),
          "the batch axes of the input and of the indices differ");
  const Tensor coordinates = expand_dims(checked_indices(indices), {-1});
  const Tensor gathered = gather_nd(moveaxis(x, axis, batch_dims), coordinates, batch_dims);
  // The axes between the batch and `axis` belong before those of the indices.
  Axes order = axis_range(0, gathered.rank());
  const auto between = order.begin() + indices.rank();
  std::rotate(order.begin() + batch_dims, between, between + axis - batch_dims);
  return transpose(gathered, order);
}

Tensor reduce_segments(Tensor data, Tensor ids, Tensor count, Combine combine) {
  ir::Graph& graph = graph_of(data);
  ids = to_indices(graph, ids);
  require(ids, all(ids < count), "a segment id is not below the number of segments");
  // Index -1 is one more row, which takes what is dropped.
  const Tensor base = full(graph, {count + 1, dims_between(data, ids.rank(), data.rank())},
                           neutral_value(combine, data.dtype()), data.dtype());
  return slice(put(base, maximum(ids, -1), data, 0, combine), {0}, {count}, {0});
}

Tensor truncated_mean(Tensor x, const Over& over, bool keep) {
  if (is_inexact(x.dtype())) return mean(x, over, keep);
  const Tensor wide = sum(cast(x, DType::int64), over, keep);
  return cast(truncate_divide(wide, maximum(count_over(x, over.axes.value_or(Axes{})), 1)), x.dtype());
}

}  // namespace regraft::ops
