#include "nn/detection.h"

#include <limits>

#include "nn/resize.h"
#include "ops/all.h"
#include "ops/arrays.h"

namespace regraft::ops {
namespace {

constexpr double kNoScore = -std::numeric_limits<double>::infinity();

Tensors coordinates_of(Tensor boxes) {
  merge_dims(boxes->type().dim(-1), 4, "the number of a box's coordinates and 4");
  return {take(boxes, 0, -1), take(boxes, 1, -1), take(boxes, 2, -1), take(boxes, 3, -1)};
}

/// Stacks what `pool` makes of each row of `operands`, as [regions, channels, height, width].
Tensor for_each_region(Tensor x, const Shape& size, const Tensors& operands,
                       const std::function<Tensor(const Tensors&)>& pool) {
  if (x.rank() != 4 || size.size() != 2) fail("expected images of rank 4 and 2 output sizes, got {} and {}", x, size);
  const Tensor count = dim_of(operands[0], 0);
  const Tensor pooled = repeat(count, {list_new(count, x.dtype())}, [&](Tensor i, const Tensors& list) -> Tensors {
    Tensors rows;
    for (const Tensor operand : operands) rows.push_back(take(operand, i));
    return {list_set(list[0], i, pool(rows))};
  })[0];
  return list_stack(pooled, to_vector(graph_of(x), {dim_of(x, 1), Array(size)}));
}

Tensor column_of_bins(Tensor x, int64_t count) { return expand_dims(iota(to_indices(graph_of(x), count)), {1}); }

}  // namespace

Boxes Boxes::from_corners(Tensor boxes) {
  const Tensors c = coordinates_of(boxes);
  return {{minimum(c[0], c[2]), minimum(c[1], c[3])}, {maximum(c[0], c[2]), maximum(c[1], c[3])}};
}

Boxes Boxes::from_centres(Tensor boxes) {
  const Tensors c = coordinates_of(boxes);
  return {{c[0] - c[2] / 2, c[1] - c[3] / 2}, {c[0] + c[2] / 2, c[1] + c[3] / 2}};
}

Tensor Boxes::area() const { return (high[0] - low[0]) * (high[1] - low[1]); }

Tensor Boxes::area_shared_with(const Boxes& other) const {
  const auto side = [&](int i) { return relu(minimum(high[i], other.high[i]) - maximum(low[i], other.low[i])); };
  return side(0) * side(1);
}

Selection non_max_suppression(const Boxes& boxes, Tensor scores, const Suppression& how) {
  const auto is_candidate = [&](Tensor score) { return how.min_score ? score > how.min_score : ~isnan(score); };
  const Tensor areas = boxes.area();
  // The state is the picks, the boxes that are left, and for soft suppression their scores.
  const auto pick = [&](Tensor iteration, Tensors state) -> Iteration {
    const Tensor left = state[1];
    const Tensor current = how.soft_sigma ? state[2] : scores;
    const Tensor best =
        argmax(left & equal(current, max(where(left, current, kNoScore), {-1}, keep_dims)), -1, keep_dims);
    const auto of_best = [&](Tensor x) { return take_along_axis(x, best, -1); };
    const Tensor shared = boxes.area_shared_with(
        {{of_best(boxes.low[0]), of_best(boxes.low[1])}, {of_best(boxes.high[0]), of_best(boxes.high[1])}});
    const Tensor overlaps = shared / where(shared > 0, areas + of_best(areas) - shared, 1);
    const Tensor others = left & not_equal(iota_along(scores, -1), best);
    state[0] = put(state[0], iteration, squeeze(where(of_best(left), best, -1), {-1}), -1, Combine::replace);
    state[1] = others & ~(overlaps > how.max_overlap);
    if (how.soft_sigma) {
      const Tensor is_soft = how.soft_sigma > 0;
      state[2] = current * where(others & is_soft, exp(-0.5 * square(overlaps) / where(is_soft, how.soft_sigma, 1)), 1);
      state[1] = where(is_soft, others & is_candidate(state[2]), state[1]);
    }
    return {any(state[1]) & (iteration + 1 < how.limit), state};
  };
  const Sizes shape{dims_between(scores, 0, scores.rank() - 1), how.limit};
  Tensors state{full(graph_of(scores), shape, -1, DType::int64), is_candidate(scores)};
  if (how.soft_sigma) state.push_back(scores);
  // Without boxes there is no best one, so the loop's body would be ill-typed.
  if (scores->type().dim(-1) != 0 && state[0]->type().dim(-1) != 0)
    state = loop(any(state[1]) & (how.limit > 0), state, pick).variables;
  return {state[0],
          gather_elements(pad_axes(how.soft_sigma ? state[2] : scores, {-1}, {0}, {1}, kNoScore), state[0], -1)};
}

Tensor roi_align(Tensor x, Tensor boxes, Tensor images, const RoiAlign& how) {
  // The taps of one axis are [2, bins, samples].
  const auto taps_of = [&](Tensor box, int axis) -> std::pair<Taps, Tensor> {
    const Tensor start = take(box, 1 - axis);
    const Tensor extent = take(box, 3 - axis) - start;
    const Tensor bin = (how.half_pixel ? extent : maximum(extent, 1)) / how.size[axis];
    const Tensor wanted =
        how.sampling_ratio > 0 ? to_indices(graph_of(x), how.sampling_ratio) : cast(ceil(bin), DType::int64);
    const Tensor samples = maximum(wanted, 1);
    const Tensor positions =
        start + bin * column_of_bins(x, how.size[axis]) + bin * (cast(iota(samples), bin.dtype()) + 0.5) / samples;
    const Tensor size = dim_of(x, axis + 2);
    const auto [pixels, weights] = taps_around(clip(positions, 0, size - 1), Interpolation::linear);
    return {{minimum(cast(pixels, DType::int64), size - 1), how.averages ? weights / samples : weights},
            (positions >= -1) & (positions <= size) & (wanted > 0)};
  };
  // With the samples stacked in one image, no region needs a copy of its own.
  const Tensor stacked = merge_axes(swapaxes(x, 0, 1), 1, 3);
  return for_each_region(x, how.size, {how.half_pixel ? boxes - 0.5 : boxes, images}, [&](const Tensors& region) {
    const auto [rows, row_is_inside] = taps_of(region[0], 0);
    const auto [columns, column_is_inside] = taps_of(region[0], 1);
    const Tensor values = take(take(stacked, region[1] * dim_of(x, 2) + rows.pixels, 1), columns.pixels, 4);
    // A weight of 0 would not keep a NaN at the edge from the samples beyond it.
    const Tensor terms = where(expand_dims(row_is_inside, {2, 3, 4}) & column_is_inside,
                               values * (expand_dims(rows.weights, {3, 4, 5}) * columns.weights), 0);
    // ONNX's maximum is over the weighted pixels, and not over the samples.
    return how.averages ? sum(terms, {1, 3, 4, 6}) : max(terms, {1, 3, 4, 6});
  });
}

Tensor roi_max_pool(Tensor x, Tensor regions, const Shape& size, double scale) {
  return for_each_region(x, size, {stop_gradient(regions)}, [&](const Tensors& region) {
    const Tensor box = sign(region[0]) * floor(abs(region[0] * scale) + 0.5);
    Tensor pooled = take(x, cast(take(region[0], 0), DType::int64));
    for (int axis = 0; axis < 2; ++axis) {
      const Tensor start = take(box, 2 - axis);
      const Tensor bin = maximum(take(box, 4 - axis) - start + 1, 1) / size[axis];
      const Tensor bins = column_of_bins(x, size[axis]);
      const Tensor offsets = iota(dim_of(x, axis + 2)) - start;
      const Tensor inside = (offsets >= floor(bin * bins)) & (offsets < ceil(bin * (bins + 1)));
      // Each pass pools axis 1, and puts its bins last.
      pooled = max(where(inside, expand_dims(moveaxis(pooled, 1, 2), {2}), kNoScore), {3});
    }
    return where(equal(pooled, kNoScore), 0, pooled);
  });
}

}  // namespace regraft::ops
