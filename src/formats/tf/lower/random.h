#pragma once

#include "formats/tf/lower/node.h"

namespace regraft::tf {

/// A new random key for each run, from the attributes `seed` and `seed2`.
Tensor key_of_run(const TfNode& n);

/// One of `logits`' classes for each of `uniform`'s numbers, in the dtype that the node asks for.
Tensor draw_classes(const TfNode& n, Tensor logits, Tensor uniform);

/// Integers from the node's last input but one up to its last, from uint64 words of random bits.
Tensor integers_in_range(const TfNode& n, Tensor words);

}  // namespace regraft::tf
