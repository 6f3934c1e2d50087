#pragma once

#include "ops/builder.h"

// The products of the chain rule, whose zeros are strong: where no gradient arrives none leaves, even if the slope is
// infinite or NaN. Each has the derivatives of the plain product, which a `where` on the gradient would lose at zero.
namespace regraft::ops {

extern const OpDef scale_gradient_op, divide_gradient_op, strong_multiply_op;

/// `gradient * slope` and `gradient / divisor`, but 0 wherever the gradient is.
Tensor scale_gradient(Tensor gradient, const Operand& slope);
Tensor divide_gradient(Tensor gradient, const Operand& divisor);

/// `a * b`, but 0 wherever either is. For a slope that is 0 only where the result is truly flat, as that of a square
/// is: one that has merely underflowed must not turn an infinite gradient into a plausible zero.
Tensor strong_multiply(Tensor a, Tensor b);

/// The derivative rules of `a * b` and of `a / b`.
Tensors product_vjp(const VjpArgs& op);
Tensors quotient_vjp(const VjpArgs& op);

}  // namespace regraft::ops
