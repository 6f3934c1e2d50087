#include "nn/sampling.h"

#include "nn/resize.h"
#include "ops/shape.h"

namespace regraft::ops {
namespace {

constexpr double kCubicCoefficient = -0.75;

/// Moves positions into an axis of `size` pixels, unless zeros lie outside it.
Tensor folded(Tensor positions, Tensor size, const GridSampling& how) {
  if (how.outside == Outside::zeros) return positions;
  if (how.outside == Outside::reflection) {
    const double margin = how.align_corners ? 0 : 0.5;
    const Tensor span = maximum(size - 1 + 2 * margin, 1);
    const Tensor shifted = positions + margin;
    const Tensor phase = fmod(where(shifted < 0, -shifted, shifted), 2 * span);
    positions = where(phase < span, phase, 2 * span - phase) - margin;
  }
  // Not `clip`: as in PyTorch, a position right on the edge gets no gradient.
  return where(positions <= 0, 0, where(positions >= size - 1, size - 1, positions));
}

Taps taps_on_axis(Tensor coordinates, Tensor size, const GridSampling& how) {
  const Tensor positions = how.align_corners ? (coordinates + 1) / 2 * (size - 1) : ((coordinates + 1) * size - 1) / 2;
  Taps taps;
  if (how.method == Interpolation::cubic) {
    taps = taps_around(positions, how.method, kCubicCoefficient);
    taps.pixels = folded(taps.pixels, size, how);
  } else if (how.method == Interpolation::linear) {
    taps = taps_around(folded(positions, size, how), how.method, kCubicCoefficient);
  } else {
    taps.pixels = expand_dims(round(folded(positions, size, how)), {0});
    taps.weights = ones_like(taps.pixels);
  }
  return taps;
}

/// Combines each tap of the earlier axes with each tap of the next.
Tensor each_pair(Tensor (*combine)(const Operand&, const Operand&), Tensor earlier, Tensor next) {
  return merge_axes(combine(expand_dims(earlier, {1}), next), 0, 2);
}

Tensors decompose_grid_sample(const OpArgs& op) {
  const Tensor x = op.input(0);
  const Tensor grid = cast(op.input(1), promote(op.input(1).dtype(), DType::float32));
  const auto& how = op.params<GridSampling>();
  const int spatial_rank = x.rank() - 2;

  // All are [taps, batch, output spatial...]. A row holds all channels of one pixel.
  Tensor rows = align_with_axis(iota(dim_of(x, 0)), 1, x.rank());
  Tensor weights;
  Tensor inside;
  for (int axis = 0; axis < spatial_rank; ++axis) {
    const Tensor size = dim_of(x, axis + 2);
    Taps taps = taps_on_axis(take(grid, spatial_rank - 1 - axis, -1), cast(size, grid.dtype()), how);
    const Tensor is_inside = (taps.pixels >= 0) & (taps.pixels < size);
    inside = inside ? each_pair(bitwise_and, inside, is_inside) : is_inside;
    taps.weights = where(is_inside, taps.weights, 0);
    rows = each_pair(add, rows * size, clip(cast(taps.pixels, DType::int64), 0, size - 1));
    weights = weights ? each_pair(multiply, weights, taps.weights) : taps.weights;
  }
  const Tensor terms = take(flatten_2d(moveaxis(x, 1, -1), -1), rows) * expand_dims(cast(weights, x.dtype()), {-1});
  // A weight of 0 would not keep a NaN at the edge from the samples beyond it.
  return {
      moveaxis(sum(how.outside == Outside::zeros ? where(expand_dims(inside, {-1}), terms, 0) : terms, {0}), -1, 1)};
}

Types infer_grid_sample(const InferArgs& op) {
  const Type& x = op.input(0);
  const Type& grid = op.input(1);
  expect_float(x);
  expect_float(grid);
  if (x.rank() < 3 || grid.rank() != x.rank() || !compatible(grid.dim(-1), x.rank() - 2)) {
    fail("the grid {} does not fit the image {}", grid, x);
  }
  Dims dims{merge_dims(x.dim(0), grid.dim(0), "the batch sizes of the image and the grid"), x.dim(1)};
  dims.insert(dims.end(), grid.dims().begin() + 1, grid.dims().end() - 1);
  return {{x.dtype, dims}};
}

}  // namespace

Attributes GridSampling::describe() const {
  constexpr const char* kOutsides[] = {"zeros", "edge", "reflection"};
  return {{"method", to_string(method)},
          {"outside", std::string(kOutsides[static_cast<int>(outside)])},
          {"align_corners", align_corners}};
}

constinit const OpDef grid_sample_op{
    .name = "grid_sample",
    .infer = infer_grid_sample,
    .decompose = decompose_grid_sample,
};

Tensor grid_sample(Tensor x, Tensor grid, const GridSampling& how) { return emit(grid_sample_op, {x, grid}, how); }

}  // namespace regraft::ops
