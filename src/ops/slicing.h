#pragma once

#include "ops/builder.h"

// Ops that cut out, join or pad rectangular blocks.
namespace regraft::ops {

extern const OpDef slice_op;        // (x, starts, stops)
extern const OpDef slice_add_op;    // (base, starts, stops, update): adds the update to that slice of the base
extern const OpDef concatenate_op;  // Takes OnAxis.
extern const OpDef pad_op;          // (x, before, after, scalar value)

struct Slicing {
  Axes axes;
  Shape steps;
  bool operator==(const Slicing&) const = default;
  Attributes describe() const { return {{"axes", axes}, {"steps", steps}}; }
};

/// The elements that a slice takes from one axis: `count` of them, the first at `start`.
struct SliceRange {
  Dim start;
  Dim count;
};

/// Python's rules: a negative bound counts from the end, and bounds are clamped.
SliceRange resolve_slice(const Dim& size, const Dim& start, const Dim& stop, int64_t step);

/// Bounds that reach past either end of any axis.
inline constexpr int64_t kPastEnd = INT64_MAX;
inline constexpr int64_t kBeforeStart = INT64_MIN;

/// `x[start:stop:step]` on each of `axes`. Steps default to 1.
Tensor slice(Tensor x, const Sizes& starts, const Sizes& stops, const Axes& axes, const Shape& steps = {});
Tensor slice_add(Tensor base, const Sizes& starts, const Sizes& stops, const Axes& axes, const Shape& steps,
                 Tensor update);

/// Consecutive parts along an axis, one for each entry of `lengths`.
Tensors split_sizes(Tensor x, const Sizes& lengths, int64_t axis);

/// Moves the elements one place along an axis, towards its end or with `reverse` its start, and fills the gap.
Tensor shift_in(Tensor x, int64_t axis, bool reverse, const Operand& fill);

}  // namespace regraft::ops
