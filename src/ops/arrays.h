#pragma once

#include "ops/builder.h"

// Array functions that several formats have, each made of a few primitives.
namespace regraft::ops {

Tensor flatten(Tensor x);
Tensor reverse_axes(Tensor x);
/// Removes every axis of size 1. Which those are must be known.
Tensor squeeze_all(Tensor x);
/// As `split_sizes`, but one length may be -1, for all that the others leave.
Tensors split_with_rest(Tensor x, Tensor lengths, int64_t axis);
/// NumPy's `repeat`, cut to `length` if that is given.
Tensor repeat_each(Tensor x, const Operand& times, int64_t axis, Tensor length = {});
/// As `pad`, with entries for `axes` only.
Tensor pad_axes(Tensor x, const Axes& axes, const Sizes& before, const Sizes& after, const Operand& value = 0,
                PadMode mode = PadMode::constant);
/// Reverses the first `lengths[b]` steps of each sample.
Tensor reverse_sequence(Tensor x, Tensor lengths, int64_t batch_axis, int64_t time_axis);

/// The rows of `x` at which the vector `mask` holds.
Tensor compress(Tensor x, Tensor mask);
/// How often each number below `count` occurs among the int64 `ids`.
Tensor occurrences(Tensor ids, Tensor count);

struct Unique {
  Tensor values;
  /// Where each value first appears, which value each element is, and how often each appears.
  Tensor firsts;
  Tensor inverse;
  Tensor counts;
};

/// The distinct slices along an axis: sorted, or else in the order in which they appear.
Unique unique(Tensor x, int64_t axis, bool sorted);

// Arithmetic with TensorFlow's gradients, which are Keras's too.

/// At a tie `a` gets all of the gradient.
Tensor first_maximum(Tensor a, Tensor b);
Tensor first_minimum(Tensor a, Tensor b);
/// A negative base gives its exponent no gradient, rather than NaN.
Tensor safe_power(Tensor base, Tensor exponent);
/// a / b, but 0 wherever `vanishes` holds, in the gradient too.
Tensor divide_unless(Tensor vanishes, Tensor a, Tensor b);
inline Tensor divide_no_nan(Tensor a, Tensor b) { return divide_unless(equal(b, 0), a, b); }
/// As `where`, but a vector picks whole rows.
Tensor select_rows(Tensor condition, Tensor if_true, Tensor if_false);

}  // namespace regraft::ops
