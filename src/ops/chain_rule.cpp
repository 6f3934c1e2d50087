#include "ops/chain_rule.h"

#include "ops/elementwise.h"

namespace regraft::ops {
namespace {

/// Replaces only the NaNs, so that a saved backward pass can still be differentiated where its gradient is zero.
Tensors cleared(Tensor plain, Tensor is_zero) { return {where(isnan(plain) & is_zero, 0, plain)}; }

}  // namespace

constinit const OpDef scale_gradient_op{
    .name = "scale_gradient",
    .kind = OpKind::elementwise,
    .infer = float_elementwise,
    .vjp = [](const VjpArgs& op) -> Tensors {
      return {scale_gradient(op.grad(), op.input(1)), strong_multiply(op.grad(), op.input(0))};
    },
    .decompose = [](const OpArgs& op) { return cleared(op.input(0) * op.input(1), equal(op.input(0), 0)); },
};

constinit const OpDef divide_gradient_op{
    .name = "divide_gradient",
    .kind = OpKind::elementwise,
    .infer = float_elementwise,
    .vjp = quotient_vjp,
    .decompose = [](const OpArgs& op) { return cleared(op.input(0) / op.input(1), equal(op.input(0), 0)); },
};

constinit const OpDef strong_multiply_op{
    .name = "strong_multiply",
    .kind = OpKind::elementwise,
    .infer = float_elementwise,
    .vjp = product_vjp,
    .decompose =
        [](const OpArgs& op) {
          return cleared(op.input(0) * op.input(1), equal(op.input(0), 0) | equal(op.input(1), 0));
        },
};

Tensor scale_gradient(Tensor gradient, const Operand& slope) {
  return emit(scale_gradient_op, unify({gradient, slope}));
}

Tensor divide_gradient(Tensor gradient, const Operand& divisor) {
  return emit(divide_gradient_op, unify({gradient, divisor}));
}

Tensor strong_multiply(Tensor a, Tensor b) { return emit(strong_multiply_op, unify({a, b})); }

Tensors product_vjp(const VjpArgs& op) {
  return {strong_multiply(op.grad(), op.input(1)), strong_multiply(op.grad(), op.input(0))};
}

Tensors quotient_vjp(const VjpArgs& op) {
  const Tensor scaled = divide_gradient(op.grad(), op.input(1));
  return {scaled, -strong_multiply(scaled, op.output())};
}

}  // namespace regraft::ops
