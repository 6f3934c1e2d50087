#include "nn/projective.h"

#include "nn/sampling.h"
#include "ops/all.h"
#include "ops/operands.h"

namespace regraft::ops {
namespace {

/// Brings positions onto an axis of `size` pixels.
Tensor onto_axis(Tensor positions, Tensor size, Surroundings surroundings) {
  if (surroundings == Surroundings::constant) return positions;
  if (surroundings == Surroundings::reflect) {
    const Tensor phase = positions - 2 * size * floor(positions / (2 * size));
    positions = where(phase < size, phase, 2 * size - 1 - phase);
  } else if (surroundings == Surroundings::wrap) {
    // TensorFlow counts turns of one pixel less than it then moves by.
    const Tensor turns = floor(abs(positions) / maximum(size - 1, 1));
    positions = positions + size * where(positions < 0, turns + 1, where(positions > size - 1, -turns, 0));
  }
  return clip(positions, 0, size - 1);
}

}  // namespace

Tensor project_images(Tensor images, Tensor transforms, Tensor size, const Projection& how) {
  const Tensor pixels = widened(with_rank(images, 4, "the images"));
  merge_dims(with_rank(transforms, 2, "the transforms")->type().dim(1), 8, "the length of a transform and 8");
  size = reshape(to_indices(graph_of(images), size), {2});
  const Tensor columns = cast(iota(take(size, 1)), transforms.dtype());
  const Tensor rows = expand_dims(cast(iota(take(size, 0)), transforms.dtype()), {1});
  const auto entry = [&](int i) { return expand_dims(take(transforms, i, 1), {1, 2}); };
  const Tensor depth = entry(6) * columns + entry(7) * rows + 1;

  std::vector<Operand> coordinates;
  Tensor covered;
  for (const int i : {0, 1}) {
    const Tensor extent = cast(dim_of(images, 2 - i), transforms.dtype());
    const Tensor scaled = entry(3 * i) * columns + entry(3 * i + 1) * rows + entry(3 * i + 2);
    Tensor along = onto_axis(scaled / where(equal(depth, 0), 1, depth), extent, how.surroundings);
    // Halves round away from zero.
    if (how.method == Interpolation::nearest) along = stop_gradient(sign(along) * floor(abs(along) + 0.5));
    // A point at infinity lies outside.
    along = where(equal(depth, 0), -2, along);
    coordinates.emplace_back(along);
    const Tensor inside = clip(minimum(along + 1, extent - along), 0, 1);
    covered = covered ? covered * inside : inside;
  }
  const Tensor positions = broadcast_to(stack(coordinates, -1), {dim_of(images, 0), size, 2});
  const Tensor sampled = emit(interpolate_op, {pixels, as(positions, pixels.dtype())}, Interpolating{how.method});
  const Tensor fill = to_tensor(graph_of(images), how.fill, pixels.dtype());
  const Tensor bare = expand_dims(1 - covered, {-1});
  return as(sampled + where(bare > 0, bare * fill, 0), images.dtype());
}

}  // namespace regraft::ops
