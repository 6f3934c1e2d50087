#pragma once

#include "ops/builder.h"

// Reading the bits of one dtype as another.
namespace regraft::ops {

/// (x) with Cast, between a float and the signed integer of its width. The decomposition is arithmetic, and so makes
/// every NaN the same.
extern const OpDef bitcast_op;

/// As in TensorFlow, a narrower dtype adds a last axis, and a wider one takes it away. The low bytes come first.
Tensor bitcast(Tensor x, DType dtype);

}  // namespace regraft::ops
