#pragma once

#include "ops/builder.h"

// Ops that read or write at computed positions. Indices are int64, may be negative, and are checked by the kernels.
namespace regraft::ops {

extern const OpDef take_op;             // (x, indices) with OnAxis
extern const OpDef take_along_axis_op;  // (x, indices) with OnAxis; off the axis, `indices` may be smaller than `x`
extern const OpDef put_op;              // (base, indices, updates) with Put; the mirror of take
extern const OpDef put_along_axis_op;   // (base, indices, updates) with Put; the mirror of take_along_axis
extern const OpDef ravel_index_op;      // (coordinates [..., k], sizes [k])
extern const OpDef argwhere_op;         // (mask, the number of its true elements)

/// How an update meets what is there. With `replace`, the last of several updates to one place wins.
enum class Combine : uint8_t { replace, add, multiply, maximum, minimum };

struct Put {
  int axis;
  Combine combine;
  bool operator==(const Put&) const = default;
  Attributes describe() const;
};

/// ONNX's GatherElements: as `take_along_axis`, but without broadcasting.
Tensor gather_elements(Tensor x, Tensor indices, int64_t axis);

/// `base` with `updates`, which has the shape of `take(base, indices, axis)`, written at those places.
Tensor put(Tensor base, const Operand& indices, Tensor updates, int64_t axis, Combine combine);
/// `base` with `updates`, which has the shape of `indices`, written where `gather_elements` would read.
Tensor put_along_axis(Tensor base, Tensor indices, Tensor updates, int64_t axis, Combine combine);

/// Row-major offsets from coordinates, which lie along the last axis.
Tensor ravel_index(Tensor coordinates, Tensor sizes);

/// Each row of `coordinates` picks from the axes of `x` that follow the `batch_dims` which both share.
Tensor gather_nd(Tensor x, Tensor coordinates, int64_t batch_dims = 0);
Tensor scatter_nd(Tensor base, Tensor coordinates, Tensor updates, Combine combine);

}  // namespace regraft::ops
