#include "nn/axes.h"

#include "ops/all.h"
#include "ops/arrays.h"
#include "ops/operands.h"

namespace regraft::ops {
namespace {

/// For each of `rank` axes, whether the vector lists it.
Tensor listed_axes(Tensor axes, int rank) {
  return any(equal(expand_dims(axes, {1}), Array(axis_range(0, rank))), {0});
}

/// The positions of the axes that the vector does not list, in order.
Tensor unlisted_axes(Tensor axes, int rank) {
  const Tensor positions = flatten(argwhere(~listed_axes(axes, rank)));
  return reshape(positions, {rank - axes->type().dim(0).size()});
}

}  // namespace

bool lists_axes(Tensor axes) {
  if (!axes) return false;
  const Dim count = axes->type().element_count();
  return count.is_static() ? count != 0 : coincidence_of(equal(prod(shape_of(axes)), 0), 2, "the axes") == 0;
}

Tensor reduce_over(Tensor x, Tensor axes, bool keep, const AxisReduction& reduce) {
  if (!is_open(axes)) return reduce(x, constant_integers(axes, "the axes"), keep);
  // Each axis becomes two: one that is reduced and one that is kept, of which either has the size 1.
  const int rank = x.rank();
  const Tensor sizes = shape_of(x);
  const Tensor chosen = keep ? flatten(to_indices(graph_of(x), axes)) : axis_vector(axes, rank);
  const Tensor is_reduced = listed_axes(where(chosen < 0, chosen + rank, chosen), rank);
  const Tensor pairs = stack({where(is_reduced, sizes, 1), where(is_reduced, 1, sizes)}, 1);
  Axes firsts;
  for (int64_t axis = 0; axis < rank; ++axis) firsts.push_back(2 * axis);
  const Tensor kept = reduce(reshape(x, flatten(pairs)), firsts, false);
  return keep ? kept : reshape(kept, take(sizes, unlisted_axes(chosen, rank)));
}

Tensor expand_dims_at(Tensor x, Tensor axes) {
  if (!is_open(axes)) return expand_dims(x, constant_integers(axes, "the axes"));
  const int rank = x.rank() + static_cast<int>(axes->type().element_count().size());
  const Tensor ones = constant(graph_of(x), Array(Shape(rank, 1)));
  return reshape(x, put(ones, unlisted_axes(axis_vector(axes, rank), rank), shape_of(x), 0, Combine::replace));
}

Tensor squeeze_at(Tensor x, Tensor axes) {
  if (!is_open(axes)) return squeeze(x, constant_integers(axes, "the axes"));
  return reshape(x, take(shape_of(x), unlisted_axes(axis_vector(axes, x.rank()), x.rank())));
}

Tensor take_range(Tensor x, int64_t axis, Tensor start, Tensor stop, Tensor step) {
  step = as(step, DType::int64);
  const Tensor size = dim_of(x, axis);
  const Tensor is_backward = step < 0;
  const Tensor lowest = -cast(is_backward, DType::int64);
  const Tensor highest = size + lowest;
  const auto clamped = [&](Tensor bound) {
    bound = as(bound, DType::int64);
    return minimum(maximum(where(bound < 0, bound + size, bound), lowest), highest);
  };
  const Tensor first = start ? clamped(start) : where(is_backward, highest, lowest);
  const Tensor end = stop ? clamped(stop) : where(is_backward, lowest, highest);
  const Tensor distance = (end - first) * sign(step);
  const Tensor count = where(distance > 0, truncate_divide(distance - 1, abs(step)) + 1, 0);
  return take(x, first + iota(count) * step, axis);
}

}  // namespace regraft::ops
