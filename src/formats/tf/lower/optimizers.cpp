// The steps of TensorFlow's optimizers.
#include <array>

#include "formats/tf/lower/common.h"
#include "formats/tf/lower/updates.h"

namespace regraft::tf {
namespace {

using namespace ops;

template <size_t Count>
std::array<Tensor, Count> operands(const TfNode& n) {
  std::array<Tensor, Count> inputs;
  for (size_t i = 0; i < Count; ++i) inputs[i] = n.input(static_cast<int>(i));
  return inputs;
}

/// A running average that keeps `decay` of its old value.
Tensor average(Tensor old, Tensor value, Tensor decay) { return old + (value - old) * (1 - decay); }

Tensors gradient_descent(const TfNode& n) {
  const auto [x, rate, grad] = operands<3>(n);
  return {x - rate * grad};
}

Tensors momentum(const TfNode& n) {
  const auto [x, old, rate, grad, keep] = operands<5>(n);
  const Tensor total = old * keep + grad;
  return {x - rate * (n.attr("use_nesterov", false) ? grad + total * keep : total), total};
}

Tensors keras_momentum(const TfNode& n) {
  const auto [x, old, rate, grad, keep] = operands<5>(n);
  const Tensor velocity = old * keep - rate * grad;
  return {x + (n.attr("use_nesterov", false) ? velocity * keep - rate * grad : velocity), velocity};
}

Tensor accumulated_squares(const TfNode& n, Tensor old, Tensor grad) {
  return n.attr("update_slots", true) ? old + square(grad) : old;
}

Tensors adagrad(const TfNode& n) {
  const auto [x, old, rate, grad] = operands<4>(n);
  const Tensor total = accumulated_squares(n, old, grad);
  return {x - rate * grad / sqrt(total), total};
}

Tensors adagrad_v2(const TfNode& n) {
  const auto [x, old, rate, epsilon, grad] = operands<5>(n);
  const Tensor total = accumulated_squares(n, old, grad);
  return {x - rate * grad / (sqrt(total) + epsilon), total};
}

Tensors adadelta(const TfNode& n) {
  const auto [x, old_grads, old_steps, rate, decay, epsilon, grad] = operands<7>(n);
  const Tensor grads = average(old_grads, square(grad), decay);
  const Tensor step = sqrt(old_steps + epsilon) / sqrt(grads + epsilon) * grad;
  return {x - rate * step, grads, average(old_steps, square(step), decay)};
}

Tensors rms_prop(const TfNode& n) {
  const auto [x, old_squares, old_step, rate, decay, keep, epsilon, grad] = operands<8>(n);
  const Tensor squares = average(old_squares, square(grad), decay);
  const Tensor step = old_step * keep + rate * grad / sqrt(squares + epsilon);
  return {x - step, squares, step};
}

Tensors centered_rms_prop(const TfNode& n) {
  const auto [x, old_mean, old_squares, old_step, rate, decay, keep, epsilon, grad] = operands<9>(n);
  const Tensor center = average(old_mean, grad, decay);
  const Tensor squares = average(old_squares, square(grad), decay);
  const Tensor step = old_step * keep + rate * grad / sqrt(squares - square(center) + epsilon);
  return {x - step, center, squares, step};
}

Tensors adam(const TfNode& n) {
  const auto [x, old_m, old_v, power1, power2, rate, beta1, beta2, epsilon, grad] = operands<10>(n);
  const Tensor m = average(old_m, grad, beta1);
  const Tensor v = average(old_v, square(grad), beta2);
  const Tensor direction = n.attr("use_nesterov", false) ? average(m, grad, beta1) : m;
  return {x - direction * (rate * sqrt(1 - power2) / (1 - power1)) / (sqrt(v) + epsilon), m, v};
}

Tensors amsgrad(const TfNode& n) {
  const auto [x, old_m, old_v, old_peak, power1, power2, rate, beta1, beta2, epsilon, grad] = operands<11>(n);
  const Tensor m = average(old_m, grad, beta1);
  const Tensor v = average(old_v, square(grad), beta2);
  const Tensor peak = maximum(old_peak, v);
  return {x - m * (rate * sqrt(1 - power2) / (1 - power1)) / (sqrt(peak) + epsilon), m, v, peak};
}

Tensors adamax(const TfNode& n) {
  const auto [x, old_m, old_v, power1, rate, beta1, beta2, epsilon, grad] = operands<9>(n);
  const Tensor m = average(old_m, grad, beta1);
  const Tensor v = maximum(beta2 * old_v, abs(grad));
  return {x - m * (rate / (1 - power1)) / (v + epsilon), m, v};
}

/// The second version has an input for shrinkage before the last.
Tensors ftrl(const TfNode& n) {
  const auto [x, old_squares, old_linear, grad, rate, l1, l2] = operands<7>(n);
  const Tensor exponent = -n.input(-1);
  const Tensor shrunk = n.inputs().size() > 8 ? grad + 2 * n.input(7) * x : grad;
  const Tensor squares = old_squares + square(grad);
  const Tensor scale = n.attr("multiply_linear_by_lr", false) ? rate : ones_like(rate);
  const Tensor linear =
      old_linear + scale * (shrunk - (power(squares, exponent) - power(old_squares, exponent)) / rate * x);
  const Tensor quadratic = scale * (power(squares, exponent) / rate + 2 * l2);
  return {(clip(linear, -l1 * scale, l1 * scale) - linear) / quadratic, squares, linear};
}

/// Applies a rule to the rows that the input after the gradient lists. Optimizers list each row once.
template <Tensors (*Rule)(const TfNode&), int Indices>
Tensors on_rows(const TfNode& n) {
  const Tensor rows = checked_indices(n.input(Indices));
  Tensors inputs = n.inputs();
  inputs.erase(inputs.begin() + Indices);
  for (size_t i = 0; i < find_lowering(n.op())->updates; ++i) inputs[i] = take(inputs[i], rows);
  Tensors values = Rule(TfNode(n.source(), inputs, n.lowerer()));
  for (size_t i = 0; i < values.size(); ++i) values[i] = put(n.inputs()[i], rows, values[i], 0, Combine::replace);
  return values;
}

constexpr UpdateRows kOptimizers[] = {
    update<gradient_descent>("ApplyGradientDescent", "ResourceApplyGradientDescent"),
    update<momentum>("ApplyMomentum", "ResourceApplyMomentum", 2),
    update<adagrad>("ApplyAdagrad", "ResourceApplyAdagrad", 2),
    update<adagrad_v2>("ApplyAdagradV2", "ResourceApplyAdagradV2", 2),
    update<adadelta>("ApplyAdadelta", "ResourceApplyAdadelta", 3),
    update<rms_prop>("ApplyRMSProp", "ResourceApplyRMSProp", 3),
    update<centered_rms_prop>("ApplyCenteredRMSProp", "ResourceApplyCenteredRMSProp", 4),
    update<adam>("ApplyAdam", "ResourceApplyAdam", 3),
    update<adamax>("ApplyAdaMax", "ResourceApplyAdaMax", 3),
    update<ftrl>("ApplyFtrl ApplyFtrlV2", "ResourceApplyFtrl ResourceApplyFtrlV2", 3),
    update<keras_momentum>("", "ResourceApplyKerasMomentum", 2),
    update<amsgrad>("", "ResourceApplyAdamWithAmsgrad", 4),
    update<on_rows<momentum, 4>>("SparseApplyMomentum", "ResourceSparseApplyMomentum", 2),
    update<on_rows<adagrad, 4>>("SparseApplyAdagrad", "ResourceSparseApplyAdagrad", 2),
    update<on_rows<adagrad_v2, 5>>("SparseApplyAdagradV2", "ResourceSparseApplyAdagradV2", 2),
    update<on_rows<adadelta, 7>>("SparseApplyAdadelta", "ResourceSparseApplyAdadelta", 3),
    update<on_rows<rms_prop, 8>>("SparseApplyRMSProp", "ResourceSparseApplyRMSProp", 3),
    update<on_rows<centered_rms_prop, 9>>("SparseApplyCenteredRMSProp", "ResourceSparseApplyCenteredRMSProp", 4),
    update<on_rows<ftrl, 4>>("SparseApplyFtrl SparseApplyFtrlV2", "ResourceSparseApplyFtrl ResourceSparseApplyFtrlV2",
                             3),
    update<on_rows<keras_momentum, 4>>("", "ResourceSparseApplyKerasMomentum", 2),
};

}  // namespace

Lowerings optimizer_lowerings() {
  static const std::vector<Lowering> rows = with_updates({}, kOptimizers);
  return rows;
}

}  // namespace regraft::tf
