#pragma once

#include "ops/builder.h"

// The hashes by which TensorFlow puts integer features in bins. They give uint64.
namespace regraft::ops {

/// FarmHash's 64-bit fingerprint of each integer's decimal spelling.
Tensor fingerprint_decimal(Tensor x);

/// What a cross starts from, unless it is given another key.
constexpr int64_t kCrossKey = 0xdecafcaffe;

/// One hash for the integers at each position of the features, as in a sparse cross.
Tensor fingerprint_cross(const Tensors& features);

/// The remainder of such a hash, as int64.
Tensor bin_of(Tensor hash, int64_t bins);

}  // namespace regraft::ops
