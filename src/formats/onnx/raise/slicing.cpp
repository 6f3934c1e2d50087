#include "ops/slicing.h"

#include <algorithm>

#include "formats/onnx/raise/table.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/shape.h"
#include "passes/patterns.h"

namespace regraft::onnx {
namespace {

using namespace ops;

/// The elements that a slice takes from one of its axes, by the rules of `resolve_slice`.
struct Range {
  Range(const CoreNode& n, size_t slot) : step(n.params<Slicing>().steps[slot]) {
    const Tensor size = dim_of(n.input(0), n.params<Slicing>().axes[slot]);
    const int lowest = step > 0 ? 0 : -1;
    const auto bound = [&](int input) {
      return minimum(maximum(from_start(take(n.input(input), slot), size), lowest), size + lowest);
    };
    start = bound(1);
    count = truncate_divide(maximum(step > 0 ? bound(2) - start : start - bound(2), 0) + (std::abs(step) - 1),
                            std::abs(step));
  }

  Tensor positions() const { return start + iota(count) * step; }

  int64_t step;
  Tensor start;
  Tensor count;
};

/// Going backwards, ONNX clamps a start before the axis to its first element, where Python takes nothing. And
/// onnxruntime reads the largest integers as a stop before the axis.
Tensor stops_for_onnx(const CoreNode& n) {
  const auto& [axes, steps] = n.params<Slicing>();
  if (std::ranges::min(steps) > 0) return n.input(2);
  std::vector<Operand> stops;
  for (size_t slot = 0; slot < axes.size(); ++slot) {
    const Tensor start = take(n.input(1), slot);
    Tensor stop = take(n.input(2), slot);
    if (steps[slot] < 0) stop = minimum(stop, INT32_MAX - 1);
    const bool may_miss = steps[slot] < 0 && !is_nonnegative(start) && known_integers(start) != Shape{-1};
    stops.emplace_back(may_miss ? where(start < -dim_of(n.input(0), axes[slot]), 0, stop) : stop);
  }
  return to_vector(n.graph(), Sizes(stops));
}

Tensor raise_slice(const CoreNode& n) {
  const auto& [axes, steps] = n.params<Slicing>();
  Tensor x = n.input(0);
  if (axes.empty()) return x;
  const bool is_dense = steps == Shape(steps.size(), 1);
  if (n.opset() >= 10) {
    return n.as("Slice", {x, n.input(1), stops_for_onnx(n), vector_of(n.graph(), axes),
                          is_dense ? Tensor() : vector_of(n.graph(), steps)});
  }
  const std::optional<Shape> starts = known_integers(n.input(1));
  const std::optional<Shape> stops = known_integers(n.input(2));
  if (is_dense && starts && stops) return n.as("Slice", {x}, {{"starts", *starts}, {"ends", *stops}, {"axes", axes}});
  for (size_t slot = 0; slot < axes.size(); ++slot) x = take(x, Range(n, slot).positions(), axes[slot]);
  return x;
}

/// Spreads the update out to the size of the base, with zeros between.
Tensor raise_slice_add(const CoreNode& n) {
  const Axes& axes = n.params<Slicing>().axes;
  const Tensor base = n.input(0);
  Tensor update = n.input(3);
  std::vector<Operand> before(base.rank(), 0);
  for (size_t slot = 0; slot < axes.size(); ++slot) {
    const Range range(n, slot);
    if (range.step == 1) {
      before[axes[slot]] = range.start;
    } else {
      const Tensor room = zeros(shape_with(update, axes[slot], dim_of(base, axes[slot])), base);
      update = put(room, range.positions(), update, axes[slot], Combine::replace);
    }
  }
  const Tensor low = to_vector(n.graph(), Sizes(before));
  update = pad(update, low, shape_of(base) - shape_of(update) - low);
  return filling_of(base) == 0 ? update : base + update;
}

/// The first Pad takes only floats, and only constants to pad them by.
Tensor pad_by_joining(const CoreNode& n) {
  Tensor x = n.input(0);
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Tensor before = take(n.input(1), axis);
    const Tensor after = take(n.input(2), axis);
    if (known_integers(before) == Shape{0} && known_integers(after) == Shape{0}) continue;
    const auto margin = [&](Tensor width) { return broadcast_to(n.input(3), shape_with(x, axis, maximum(width, 0))); };
    const Tensor start = maximum(-before, 0);
    const Tensor stop = start + before + dim_of(x, axis) + after;
    x = slice(concatenate({margin(before), x, margin(after)}, axis), {start}, {stop}, {axis});
  }
  return x;
}

Tensor raise_pad(const CoreNode& n) {
  const Tensor pads = concatenate({n.input(1), n.input(2)});
  const Tensor value = n.input(3);
  if (n.opset() >= 11) return n.as("Pad", {n.input(0), pads, filling_of(value) == 0 ? Tensor() : value});
  const bool fits_attribute = value->known() && value->known().cast(DType::float32).cast(n.dtype()) == value->known();
  if (!is_float(n.dtype()) || !pads->known() || !fits_attribute) return pad_by_joining(n);
  return n.as("Pad", {n.input(0)}, {{"pads", pads->known().to_integers()}, {"value", value->known().to_doubles()[0]}});
}

Tensor raise_concatenate(const CoreNode& n) {
  const int axis = n.params<OnAxis>().axis;
  Tensors parts = n.inputs();
  std::erase_if(parts, [&](Tensor part) { return part->type().dim(axis) == 0; });
  if (parts.size() <= 1) return parts.empty() ? n.input(0) : parts[0];
  return n.as("Concat", parts, {{"axis", int64_t{axis}}});
}

constexpr Raising kSlicingRaisings[] = {
    {&slice_op, raise_slice, kPlain},
    {&slice_add_op, raise_slice_add, kWide},
    {&concatenate_op, raise_concatenate, kPlain},
    {&pad_op, raise_pad, kWide | Dtypes{DType::int8, DType::uint8}},
};

}  // namespace

Raisings slicing_raisings() { return kSlicingRaisings; }

}  // namespace regraft::onnx
