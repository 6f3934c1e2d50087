#include <algorithm>

#include "ops/chain_rule.h"
#include "ops/elementwise.h"

namespace regraft::ops {
namespace {

using ElementsRule = std::optional<Dims> (*)(const InferArgs&);

constexpr OpDef arithmetic(std::string_view name, Tensors (*vjp)(const VjpArgs&), ElementsRule elements = nullptr) {
  return {.name = name, .kind = OpKind::elementwise, .infer = numeric_elementwise, .vjp = vjp, .elements = elements};
}

template <Dim (*Function)(const Dims&)>
std::optional<Dims> each(const InferArgs& op) {
  return map_elements(op, Function);
}

Dim sum_of(const Dims& x) { return x[0] + x[1]; }
Dim difference_of(const Dims& x) { return x[0] - x[1]; }
Dim product_of(const Dims& x) { return x[0] * x[1]; }
Dim larger_of(const Dims& x) { return max(x[0], x[1]); }
Dim smaller_of(const Dims& x) { return min(x[0], x[1]); }
Dim negative_of(const Dims& x) { return x[0] * -1; }
// Rounding down and towards zero agree only for these.
Dim quotient_of(const Dims& x) {
  return x[0].is_nonnegative() && x[1].is_nonnegative() && x[1] != 0 ? x[0] / x[1] : Dim::unknown();
}

Tensors piecewise_constant(const VjpArgs&) { return {}; }

Tensors add_vjp(const VjpArgs& op) { return {op.grad(), op.grad()}; }
Tensors subtract_vjp(const VjpArgs& op) { return {op.grad(), -op.grad()}; }
Tensors negative_vjp(const VjpArgs& op) { return {-op.grad()}; }

/// The gradient goes to the operand that won, and is halved at a tie.
template <bool IsMaximum>
Tensors extremum_vjp(const VjpArgs& op) {
  const Tensor a = op.input(0);
  const Tensor b = op.input(1);
  const Tensor share = where(equal(a, b), op.grad() * 0.5, op.grad());
  return {where(IsMaximum ? a < b : b < a, 0, share), where(IsMaximum ? b < a : a < b, 0, share)};
}

Tensors power_vjp(const VjpArgs& op) {
  const Tensor base = op.input(0);
  const Tensor exponent = op.input(1);
  Tensors grads(2);
  if (op.wants(0)) {
    // 0 ** 0 is flat in its base, where the formula gives 0 * infinity.
    const bool never_zero = exponent->known() && std::ranges::count(exponent->known().to_doubles(), 0.0) == 0;
    const Tensor lower = never_zero ? exponent - 1 : where(equal(exponent, 0) & equal(base, 0), 1, exponent - 1);
    grads[0] = strong_multiply(op.grad(), exponent * power(base, lower));
  }
  if (op.wants(1)) grads[1] = scale_gradient(op.grad(), op.output() * log(where(equal(base, 0), 1, base)));
  return grads;
}

Tensors clip_vjp(const VjpArgs& op) {
  const Tensor x = op.input(0);
  const Tensor low = op.input(1);
  const Tensor high = op.input(2);
  Tensors grads{where(x >= low, where(x <= high, op.grad(), 0), 0), {}, {}};
  if (op.wants(1)) grads[1] = where((x < low) & (low <= high), op.grad(), 0);
  if (op.wants(2)) grads[2] = where((x > high) | (low > high), op.grad(), 0);
  return grads;
}

Tensor rounding(const OpDef& op, Tensor x) { return is_inexact(x.dtype()) ? emit(op, {x}) : identity(x); }

}  // namespace

constinit const OpDef add_op = arithmetic("add", add_vjp, each<sum_of>);
constinit const OpDef subtract_op = arithmetic("subtract", subtract_vjp, each<difference_of>);
constinit const OpDef multiply_op = arithmetic("multiply", product_vjp, each<product_of>);
constinit const OpDef divide_op = arithmetic("divide", quotient_vjp, each<quotient_of>);

constinit const OpDef fmod_op = arithmetic("fmod", [](const VjpArgs& op) -> Tensors {
  return {op.grad(), scale_gradient(op.grad(), round((op.output() - op.input(0)) / op.input(1)))};
});

constinit const OpDef power_op = arithmetic("power", power_vjp);

constinit const OpDef maximum_op = arithmetic("maximum", extremum_vjp<true>, each<larger_of>);
constinit const OpDef minimum_op = arithmetic("minimum", extremum_vjp<false>, each<smaller_of>);
constinit const OpDef clip_op = arithmetic("clip", clip_vjp);

constinit const OpDef negative_op = arithmetic("negative", negative_vjp, each<negative_of>);
constinit const OpDef abs_op{
    .name = "abs",
    .kind = OpKind::elementwise,
    .infer = [](const InferArgs& op) -> Types {
      return {{real_dtype(numeric_elementwise(op)[0].dtype), op.input(0).shape}};
    },
    .vjp = [](const VjpArgs& op) -> Tensors { return {strong_multiply(op.grad(), sign(op.input(0)))}; },
};

// Reads only the output, so the input need not outlive the forward pass.
constinit const OpDef relu_op =
    arithmetic("relu", [](const VjpArgs& op) -> Tensors { return {where(op.output() <= 0, 0, op.grad())}; });

constinit const OpDef sign_op = arithmetic("sign", piecewise_constant);
constinit const OpDef floor_op = arithmetic("floor", piecewise_constant);
constinit const OpDef ceil_op = arithmetic("ceil", piecewise_constant);
constinit const OpDef round_op = arithmetic("round", piecewise_constant);

Tensor add(const Operand& a, const Operand& b) { return emit(add_op, unify({a, b})); }
Tensor subtract(const Operand& a, const Operand& b) { return emit(subtract_op, unify({a, b})); }
Tensor multiply(const Operand& a, const Operand& b) { return emit(multiply_op, unify({a, b})); }
Tensor divide(const Operand& a, const Operand& b) { return emit(divide_op, unify({a, b}, true)); }
Tensor truncate_divide(const Operand& a, const Operand& b) { return emit(divide_op, unify({a, b})); }
Tensor fmod(const Operand& a, const Operand& b) { return emit(fmod_op, unify({a, b})); }
Tensor power(const Operand& a, const Operand& b) { return emit(power_op, unify({a, b})); }
Tensor maximum(const Operand& a, const Operand& b) { return emit(maximum_op, unify({a, b})); }
Tensor minimum(const Operand& a, const Operand& b) { return emit(minimum_op, unify({a, b})); }
Tensor clip(const Operand& x, const Operand& low, const Operand& high) { return emit(clip_op, unify({x, low, high})); }

Tensor mod(const Operand& a, const Operand& b) {
  const Tensors x = unify({a, b});
  const Tensor rest = fmod(x[0], x[1]);
  return where(not_equal(rest, 0) & ((rest < 0) ^ (x[1] < 0)), rest + x[1], rest);
}

Tensor floor_divide(const Operand& a, const Operand& b) {
  const Tensors x = unify({a, b});
  const Tensor rest = fmod(x[0], x[1]);
  const Tensor towards_zero = round(truncate_divide(x[0] - rest, x[1]));
  const Tensor quotient = towards_zero - cast(not_equal(rest, 0) & ((rest < 0) ^ (x[1] < 0)), x[0].dtype());
  // A zero divisor leaves NaN for a remainder, but the quotient is infinite.
  return is_float(x[0].dtype()) ? where(equal(x[1], 0), floor(x[0] / x[1]), quotient) : quotient;
}

Tensor negative(Tensor x) { return emit(negative_op, {x}); }
Tensor abs(Tensor x) { return emit(abs_op, {x}); }
Tensor sign(Tensor x) { return emit(sign_op, {x}); }
Tensor relu(Tensor x) { return emit(relu_op, {x}); }
Tensor square(Tensor x) { return x * x; }
Tensor floor(Tensor x) { return rounding(floor_op, x); }
Tensor ceil(Tensor x) { return rounding(ceil_op, x); }
Tensor round(Tensor x) { return rounding(round_op, x); }

}  // namespace regraft::ops
