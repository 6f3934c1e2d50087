// The ops of object detectors.
#include <limits>

#include "formats/onnx/lower/table.h"
#include "formats/onnx/lower/window.h"
#include "nn/all.h"

namespace regraft::onnx {
namespace {

using namespace ops;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// The extent of boxes along one axis.
struct Span {
  Tensor low;
  Tensor high;
};

/// Every class of every sample takes its best remaining box in the same iteration.
Tensor non_max_suppression(const OnnxNode& n) {
  const Tensor scores = n.input(1);
  if (n.input(0).rank() != 3 || scores.rank() != 3)
    fail("expected boxes and scores of rank 3, got {} and {}", n.input(0), scores);
  const auto setting = [&](size_t input, DType dtype) {
    return to_tensor(n.graph(), n.optional_input(input) ? Operand(to_scalar(n.input(input))) : 0, dtype);
  };
  const Tensor most = setting(2, DType::int64);
  const Tensor largest_overlap = setting(3, scores.dtype());
  const bool centred = n.flag("center_point_box");
  const auto span = [&](int axis) -> Span {
    const Tensor a = expand_dims(take(n.input(0), axis, 2), {1});
    const Tensor b = expand_dims(take(n.input(0), axis + 2, 2), {1});
    return centred ? Span{a - b / 2, a + b / 2} : Span{minimum(a, b), maximum(a, b)};
  };
  const Span spans[] = {span(0), span(1)};
  const Tensor areas = (spans[0].high - spans[0].low) * (spans[1].high - spans[1].low);
  const Tensor candidates = n.optional_input(4) ? scores > to_scalar(n.input(4)) : ~isnan(scores);

  const auto pick = [&](Tensor iteration, const Tensors& state) -> Iteration {
    const Tensor alive = state[0];
    const Tensor best =
        argmax(alive & equal(scores, max(where(alive, scores, -kInfinity), {2}, keep_dims)), 2, keep_dims);
    const auto of_best = [&](Tensor x) { return take_along_axis(x, best, 2); };
    const auto shared = [&](const Span& s) {
      return relu(minimum(s.high, of_best(s.high)) - maximum(s.low, of_best(s.low)));
    };
    const Tensor common = shared(spans[0]) * shared(spans[1]);
    const Tensor overlaps = common / (areas + of_best(areas) - common) > largest_overlap;
    const Tensor left = alive & ~overlaps & not_equal(iota_along(scores, 2), best);
    return {any(left) & (iteration + 1 < most),
            {left, list_push(state[1], squeeze(where(of_best(alive), best, -1), {2}))}};
  };
  const Tensor rounds =
      loop(any(candidates) & (most > 0), {candidates, list_new(to_indices(n.graph(), 0), DType::int64)}, pick)
          .variables[1];
  const Tensor picks = moveaxis(list_stack(rounds, dims_between(scores, 0, 2)), 0, 2);
  const Tensor places = argwhere(picks >= 0);
  return concatenate({slice(places, {0}, {2}, {1}), expand_dims(gather_nd(picks, places), {1})}, 1);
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

Tensor roi_align(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const Shape size{n.attr("output_height", 1), n.attr("output_width", 1)};
  const int64_t ratio = n.attr("sampling_ratio", 0);
  const bool averages = n.choice<bool>("mode", {{"avg", true}, {"max", false}});
  const bool half_pixel = n.opset() >= 16 && n.choice<bool>("coordinate_transformation_mode",
                                                            {{"half_pixel", true}, {"output_half_pixel", false}});
  const Tensor boxes = n.input(1) * n.attr("spatial_scale", 1.0f) - (half_pixel ? 0.5 : 0);

  // The pixels and weights of one axis, as [2, bins, samples].
  const auto taps_of = [&](Tensor box, int axis) -> Taps {
    const Tensor start = take(box, 1 - axis);
    const Tensor extent = take(box, 3 - axis) - start;
    const Tensor bin = (half_pixel ? extent : maximum(extent, 1)) / size[axis];
    const Tensor wanted = ratio > 0 ? to_indices(n.graph(), ratio) : cast(ceil(bin), DType::int64);
    const Tensor samples = maximum(wanted, 1);
    const Tensor bins = expand_dims(iota(to_indices(n.graph(), size[axis])), {1});
    const Tensor positions = start + bin * bins + bin * (cast(iota(samples), bin.dtype()) + 0.5) / samples;
    const Tensor pixels = dim_of(x, axis + 2);
    const Taps taps = taps_around(clip(positions, 0, pixels - 1), Interpolation::linear, 0);
    const Tensor counts = (positions >= -1) & (positions <= pixels) & (wanted > 0);
    return {minimum(cast(taps.pixels, DType::int64), pixels - 1),
            where(counts, averages ? taps.weights / samples : taps.weights, 0)};
  };
  // With the samples stacked in one image, no region needs a copy of its own.
  const Tensor stacked = merge_axes(swapaxes(x, 0, 1), 1, 3);
  return for_each_region(x, size, {boxes, n.input(2)}, [&](const Tensors& region) {
    const Taps rows = taps_of(region[0], 0);
    const Taps columns = taps_of(region[0], 1);
    const Tensor values = take(take(stacked, region[1] * dim_of(x, 2) + rows.pixels, 1), columns.pixels, 4);
    const Tensor terms = values * (expand_dims(rows.weights, {3, 4, 5}) * columns.weights);
    // The standard's maximum is over the weighted pixels, and not over the samples.
    return averages ? sum(terms, {1, 3, 4, 6}) : max(terms, {1, 3, 4, 6});
  });
}

Tensor max_roi_pool(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const auto size = n.attr<Shape>("pooled_shape");
  const double scale = n.attr("spatial_scale", 1.0f);
  return for_each_region(x, size, {stop_gradient(n.input(1))}, [&](const Tensors& region) {
    const Tensor box = sign(region[0]) * floor(abs(region[0] * scale) + 0.5);
    Tensor pooled = take(x, cast(take(region[0], 0), DType::int64));
    for (int axis = 0; axis < 2; ++axis) {
      const Tensor start = take(box, 2 - axis);
      const Tensor bin = maximum(take(box, 4 - axis) - start + 1, 1) / size[axis];
      const Tensor bins = expand_dims(iota(to_indices(n.graph(), size[axis])), {1});
      const Tensor offsets = iota(dim_of(x, axis + 2)) - start;
      const Tensor inside = (offsets >= floor(bin * bins)) & (offsets < ceil(bin * (bins + 1)));
      // Each pass pools axis 1, and puts its bins last.
      pooled = max(where(inside, expand_dims(moveaxis(pooled, 1, 2), {2}), -kInfinity), {3});
    }
    return where(equal(pooled, -kInfinity), 0, pooled);
  });
}

/// Samples the image at each tap's own position, then multiplies by the weights as one matrix.
Tensor deform_conv(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const Tensor weights = n.input(1);
  const auto [window, groups] = convolution_of(n, weights);
  const int64_t offset_groups = n.attr("offset_group", 1);
  if (groups < 1 || offset_groups < 1) fail("expected at least 1 group, got {} and {}", groups, offset_groups);
  const int rank = x.rank() - 2;
  const Tensor images = dim_of(x, 0) * offset_groups;
  const Tensor kernel = dims_between(weights, 2, rank + 2);
  const Tensor output = dims_between(n.input(2), 2, rank + 2);
  const Tensor offsets = reshape(n.input(2), {images, kernel, rank, output});

  // The pixels around each position and their weights, as [2 for each axis..., images, kernel..., output...].
  Tensor pixels = iota_along(take(offsets, 0, rank + 1), 0);
  Tensor shares =
      n.optional_input(4) ? reshape(n.input(4), {images, kernel, output}) : to_tensor(n.graph(), 1, x.dtype());
  for (int axis = 0; axis < rank; ++axis) {
    const Tensor offset = take(offsets, axis, rank + 1);
    const Tensor regular = iota_along(offset, 1 + axis) * window.dilations[axis] +
                           iota_along(offset, 1 + rank + axis) * window.strides[axis] - window.before[axis];
    const Taps taps = taps_around(widened(offset) + regular, Interpolation::linear, 0);
    const Tensor size = dim_of(x, axis + 2);
    const Axes earlier = axis_range(1, axis + 1);
    pixels = pixels * size + expand_dims(clip(cast(taps.pixels, DType::int64), 0, size - 1), earlier);
    shares =
        shares * expand_dims(where((taps.pixels >= 0) & (taps.pixels < size), as(taps.weights, x.dtype()), 0), earlier);
  }
  const Tensor parts =
      reshape(x, {images, truncate_divide(dim_of(x, 1), offset_groups), count_over(x, axis_range(2, rank + 2))});
  const Tensor by_channel = merge_axes(swapaxes(parts, 0, 1), 1, 3);
  const Tensor samples = swapaxes(sum(take(by_channel, pixels, 1) * shares, axis_range(1, rank + 1)), 0, 1);

  const Tensor depth = count_over(weights, axis_range(1, rank + 2));
  const Tensor products =
      matmul(reshape(weights, {groups, -1, depth}), reshape(samples, {dim_of(x, 0), groups, depth, prod(output)}));
  const Tensor y = reshape(products, {dim_of(x, 0), dim_of(weights, 0), output});
  return n.optional_input(3) ? y + per_channel(n.input(3), y) : y;
}

constexpr Lowering kDetection[] = {
    {"NonMaxSuppression", 10, non_max_suppression, Operands::none()},
    {"RoiAlign", 10, roi_align, {0, 1}},
    {"MaxRoiPool", 1, max_roi_pool, {0}},
    {"DeformConv", 19, deform_conv, Operands::all(), {1, 3}},
};

}  // namespace

Lowerings detection_lowerings() { return kDetection; }

}  // namespace regraft::onnx
