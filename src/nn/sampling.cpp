#include "nn/sampling.h"

#include "ops/control_flow.h"
#include "ops/operands.h"
#include "ops/shape.h"

namespace regraft::ops {
namespace {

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
    taps = taps_around(positions, how.method);
    taps.pixels = folded(taps.pixels, size, how);
  } else if (how.method == Interpolation::linear) {
    taps = taps_around(folded(positions, size, how), how.method);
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
  const Tensor grid = widened(op.input(1));
  std::vector<Taps> taps;
  for (int axis = 2; axis < x.rank(); ++axis) {
    const Tensor size = cast(dim_of(x, axis), grid.dtype());
    taps.push_back(taps_on_axis(take(grid, x.rank() - 1 - axis, -1), size, op.params<GridSampling>()));
  }
  return {sample_pixels(x, taps)};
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
  constexpr const char* kOutsides[] = {"zeros", "border", "reflection"};
  return {{"method", to_string(method)},
          {"outside", std::string(kOutsides[static_cast<int>(outside)])},
          {"align_corners", align_corners}};
}

constinit const OpDef grid_sample_op{
    .name = "grid_sample",
    .infer = infer_grid_sample,
    .decompose = decompose_grid_sample,
};

Tensor grid_sample(const Operand& input, const Operand& grid, Interpolation mode, Outside padding_mode,
                   bool align_corners) {
  const Tensors inputs = unify({input, grid}, true);
  const Tensor y = when_ranked("grid_sample", inputs, inputs[0].dtype(), [=](const Tensors& in) {
    return emit(grid_sample_op, in, GridSampling{mode, padding_mode, align_corners});
  });
  return input.tensor() && is_float(input.tensor().dtype()) ? as(y, input.tensor().dtype()) : y;
}

Tensor affine_grid(Tensor theta, Tensor shape, bool align_corners) {
  const int rank = static_cast<int>(constant_integer(dim_of(shape, 0), "the rank of the images")) - 2;
  if (theta.rank() != 3 || !compatible(theta->type().dim(1), rank) || !compatible(theta->type().dim(2), rank + 1))
    fail("{} is not a batch of affine maps for {} axes", theta, rank);
  require(theta, equal(dim_of(theta, 0), take(shape, 0)), "the batch sizes of theta and of the grid must agree");
  // Each column of the matrices, shaped to broadcast against [batch, spatial..., coordinate].
  const auto column = [&](int index) { return expand_dims(take(theta, index, 2), axis_range(1, rank + 1)); };
  Tensor grid = column(rank);
  for (int axis = 0; axis < rank; ++axis) {
    const Tensor size = take(shape, axis + 2);
    const Tensor doubled = cast(2 * iota(size) + (align_corners ? 0 : 1), theta.dtype());
    const Tensor positions = doubled / (align_corners ? maximum(size - 1, 1) : size) - 1;
    grid = grid + align_with_axis(positions, axis + 1, rank + 2) * column(rank - 1 - axis);
  }
  return grid;
}

Tensor sample_pixels(Tensor x, const std::vector<Taps>& taps) {
  // All are [taps, batch, outputs...]. A row holds all channels of one pixel.
  Tensor rows = align_with_axis(iota(dim_of(x, 0)), 1, taps.at(0).pixels.rank());
  Tensor weights;
  Tensor inside;
  for (int axis = 2; axis < x.rank(); ++axis) {
    const Tensor size = dim_of(x, axis);
    const Tensor pixels = taps[axis - 2].pixels;
    const Tensor is_inside = (pixels >= 0) & (pixels < size);
    const Tensor shares = where(is_inside, taps[axis - 2].weights, 0);
    inside = inside ? each_pair(bitwise_and, inside, is_inside) : is_inside;
    rows = each_pair(add, rows * size, clip(cast(pixels, DType::int64), 0, size - 1));
    weights = weights ? each_pair(multiply, weights, shares) : shares;
  }
  const Tensor terms = take(flatten_2d(moveaxis(x, 1, -1), -1), rows) * expand_dims(cast(weights, x.dtype()), {-1});
  // A weight of 0 would not keep a NaN at the edge from the samples beyond it.
  return moveaxis(sum(where(expand_dims(inside, {-1}), terms, 0), {0}), -1, 1);
}

}  // namespace regraft::ops
