#pragma once

#include "ops/builder.h"

// Ops that combine, scan or order the elements along axes.
namespace regraft::ops {

extern const OpDef sum_op, prod_op, max_op, min_op, mean_op;  // With Reduce.
extern const OpDef arg_extreme_op;                            // With Ranking. Removes the axis.
extern const OpDef arg_top_op;                                // (x, k) with Ranking
extern const OpDef cumsum_op;                                 // With Running.
extern const OpDef recurrence_op;  // (a, b) with Running: y[0] = b[0], and y[t] = a[t] * y[t - 1] + b[t]

struct Reduce {
  /// Sorted.
  Axes axes;
  bool keep;
  bool operator==(const Reduce&) const = default;
  Attributes describe() const { return {{"axes", axes}, {"keepdims", keep}}; }
};

/// NaN counts as the largest number, except that it also wins a search for the one smallest, as in NumPy.
struct Ranking {
  int axis;
  bool largest;
  /// Of equal elements, prefer the last. Only for `arg_extreme`.
  bool last = false;
  bool operator==(const Ranking&) const = default;
  Attributes describe() const { return {{"axis", int64_t{axis}}, {"largest", largest}, {"last", last}}; }
};

struct Running {
  int axis;
  bool reverse;
  bool operator==(const Running&) const = default;
  Attributes describe() const { return {{"axis", int64_t{axis}}, {"reverse", reverse}}; }
};

Tensor arg_extreme(Tensor x, int64_t axis, bool largest, bool last, bool keepdims);
/// The indices of the `k` largest or smallest elements, best first; equal ones keep their order.
Tensor arg_top(Tensor x, const Operand& k, int64_t axis, bool largest);

/// With `exclusive`, each result leaves out its own element.
Tensor running_sum(Tensor x, int64_t axis, bool exclusive, bool reverse);
Tensor running_product(Tensor x, int64_t axis, bool exclusive, bool reverse);

/// Booleans and integers of under 32 bits as int64, in which they are added up and multiplied out.
Tensor countable(Tensor x);

}  // namespace regraft::ops
