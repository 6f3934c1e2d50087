#pragma once

#include "ops/window.h"

// Padding never wins a maximum, and of equal maxima the first does.
namespace regraft::ops {

extern const OpDef max_pool_op;          // (x)
extern const OpDef max_pool_indices_op;  // (x): each maximum's row-major offset in its own channel's image
extern const OpDef max_pool_grad_op;     // (x, grad)
extern const OpDef avg_pool_op;          // (x)
extern const OpDef avg_pool_grad_op;     // (grad, the shape of x)

struct Pooling {
  Shape kernel;
  Window window = {};
  /// Whether an average counts the padding. What `ceil_mode` adds beyond the padding is never counted.
  bool count_padding = false;
  bool operator==(const Pooling&) const = default;
  Attributes describe() const;
};

Tensor pool_max(Tensor x, const Pooling& how);
Tensor pool_max_indices(Tensor x, const Pooling& how);
Tensor pool_max_grad(Tensor x, Tensor grad, const Pooling& how);
/// Pools `values`, which has the shape of `x`, by taking it wherever `x` has its maxima.
Tensor pool_at_maxima(Tensor x, Tensor values, const Pooling& how);
Tensor pool_average(Tensor x, const Pooling& how);
Tensor pool_average_grad(Tensor grad, const Sizes& input_shape, const Pooling& how);

}  // namespace regraft::ops
