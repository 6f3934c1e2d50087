#pragma once

#include "ops/builder.h"

// Linear algebra on the last two axes, as loops over the columns that are differentiated like any other.
namespace regraft::ops {

/// `a`, checked in the run if need be.
Tensor square_matrices(Tensor a);
/// For each matrix a vector, whose product is its determinant.
Tensor signed_pivots(Tensor a);
Tensor determinant(Tensor a);
/// The x of `a x = b`. Fails if a matrix is singular.
Tensor solve(Tensor a, Tensor b);

}  // namespace regraft::ops
