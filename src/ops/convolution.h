#pragma once

#include "ops/window.h"

// A convolution is linear in each of two operands, so it and its two gradients are each other's derivatives.
// Weights are [output channels, input channels / groups, kernel...].
namespace regraft::ops {

extern const OpDef conv_op;               // (x, weights)
extern const OpDef conv_input_grad_op;    // (grad, weights, the shape of x); also the transposed convolution
extern const OpDef conv_weights_grad_op;  // (x, grad, the shape of the weights)

struct Convolution {
  Window window = {};
  int64_t groups = 1;
  bool operator==(const Convolution&) const = default;
  Attributes describe() const;
};

Tensor convolve(Tensor x, Tensor weights, const Convolution& how);
/// Convolving a tensor of `input_shape` must give exactly the shape of `grad`.
Tensor conv_input_grad(Tensor grad, Tensor weights, const Sizes& input_shape, const Convolution& how);
Tensor conv_weights_grad(Tensor x, Tensor grad, const Sizes& weights_shape, const Convolution& how);

}  // namespace regraft::ops
