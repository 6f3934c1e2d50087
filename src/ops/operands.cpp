#include "ops/operands.h"

#include <algorithm>
#include <limits>

#include "array/narrow_dtypes.h"
#include "ops/control_flow.h"
#include "ops/shape.h"

namespace regraft::ops {
namespace {

/// Casting it to an integer saturates.
double largest_finite(DType dtype) {
  if (is_narrow(dtype)) return limits_of(dtype).highest;
  return dtype == DType::float32 ? std::numeric_limits<float>::max() : std::numeric_limits<double>::max();
}

}  // namespace

Tensor as(Tensor x, DType dtype) { return to_tensor(graph_of(x), x, dtype); }
Tensor widened(Tensor x) { return as(x, promote(x.dtype(), DType::float32)); }
Tensor to_scalar(Tensor x) { return x.has_rank() && x.rank() == 0 ? x : reshape(x, Shape{}); }

Tensor with_rank(Tensor x, int rank, std::string_view what) {
  if (x.rank() != rank) fail("{} must have rank {}, got {}", what, rank, x->type());
  return x;
}

int64_t constant_integer(Tensor operand, std::string_view what) {
  const Shape values = constant_integers(operand, what);
  if (values.size() != 1) fail("{} must be one integer, got {}", what, values);
  return values[0];
}

Tensor checked_indices(Tensor indices) {
  const Tensor wide = to_indices(graph_of(indices), indices);
  const Tensor valid = wide >= 0;
  return require(wide, wide.rank() == 0 ? valid : all(valid), "an index is negative");
}

Array lowest_value(DType dtype) { return Array::scalar(-largest_finite(dtype)).cast(dtype); }
Array highest_value(DType dtype) { return Array::scalar(largest_finite(dtype)).cast(dtype); }

Axes all_but(const Axes& axes, int rank) {
  Axes others = axis_range(0, rank);
  for (const int64_t axis : axes) std::erase(others, wrap_axis(axis, rank));
  return others;
}

Tensor extend_to_rank(Tensor x, int rank) { return x.rank() < rank ? expand_dims(x, axis_range(x.rank(), rank)) : x; }

Tensor along_axes(Tensor values, const Axes& axes, Tensor x) {
  if (!values) return {};
  const Axes sorted = normalize_axes(axes, x.rank());
  if (sorted.size() == 1 && values.rank() == 1) {
    merge_dims(x->type().dim(sorted[0]), values->type().dim(0), "the numbers of channels and of their parameters");
    return sorted[0] == x.rank() - 1 ? values : align_with_axis(values, sorted[0], x.rank());
  }
  std::vector<Operand> sizes(sorted.empty() ? 0 : x.rank() - sorted[0], 1);
  for (const int64_t axis : sorted) sizes[axis - sorted[0]] = dim_of(x, axis);
  return reshape(values, Sizes(sizes));
}

}  // namespace regraft::ops
