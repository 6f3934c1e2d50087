// The update rules.
#include <cmath>

#include "regraft/message.h"
#include "regraft/train.h"
#include "train/step.h"

namespace regraft::optim {
namespace {

using namespace ops;

using Settings = std::initializer_list<std::pair<const char*, double>>;

void check_not_negative(Settings settings) {
  for (const auto& [name, value] : settings) {
    if (!std::isfinite(value) || value < 0) fail("{} must be a number of at least 0, got {}", name, value);
  }
}

void check_fraction(Settings settings) {
  for (const auto& [name, value] : settings) {
    if (!(value >= 0 && value < 1)) fail("{} must be at least 0 and below 1, got {}", name, value);
  }
}

Tensor decayed_gradient(const Update& u, double weight_decay) {
  return weight_decay == 0 ? u.gradient : u.gradient + weight_decay * u.weight;
}

/// An exponential moving average, which starts from zero.
Tensor average(Update& u, const std::string& name, Tensor value, double decay) {
  const Tensor old = u.state(name);
  return u.store(old, decay * old + (1 - decay) * value);
}

Tensor sgd(Update& u, const SGDOptions& options) {
  Tensor direction = decayed_gradient(u, options.weight_decay);
  if (options.momentum != 0) {
    // The first gradient is not dampened.
    const Tensor added =
        options.dampening == 0 ? direction : direction * u.narrowed(1 - options.dampening * minimum(u.updates, 1));
    const Tensor old = u.state("momentum");
    const Tensor velocity = u.store(old, options.momentum * old + added);
    direction = options.nesterov ? direction + options.momentum * velocity : velocity;
  }
  return u.weight - u.narrowed(u.rate) * direction;
}

Tensor adagrad(Update& u, const AdagradOptions& options) {
  const Tensor gradient = decayed_gradient(u, options.weight_decay);
  const Tensor old = u.state("sum", options.initial_accumulator_value);
  const Tensor total = u.store(old, old + square(gradient));
  return u.weight - u.narrowed(u.rate / (1 + u.updates * options.lr_decay)) * (gradient / (sqrt(total) + options.eps));
}

Tensor rmsprop(Update& u, const RMSPropOptions& options) {
  const Tensor gradient = decayed_gradient(u, options.weight_decay);
  Tensor spread = average(u, "square", square(gradient), options.alpha);
  // Rounding can take a variance below zero.
  if (options.centered) spread = relu(spread - square(average(u, "mean", gradient, options.alpha)));
  Tensor direction = gradient / (sqrt(spread) + options.eps);
  if (options.momentum != 0) {
    const Tensor old = u.state("momentum");
    direction = u.store(old, options.momentum * old + direction);
  }
  return u.weight - u.narrowed(u.rate) * direction;
}

/// What Adam subtracts from the weight.
Tensor adam_step(Update& u, Tensor gradient, const AdamOptions& options) {
  const Tensor first = average(u, "mean", gradient, options.beta1);
  Tensor second = average(u, "square", square(gradient), options.beta2);
  if (options.amsgrad) {
    const Tensor old = u.state("largest_square");
    second = u.store(old, maximum(old, second));
  }
  const auto bias = [&](double beta) { return 1 - power(beta, u.updates + 1); };
  const Tensor deviation = sqrt(second) * u.narrowed(1 / sqrt(bias(options.beta2)));
  return u.narrowed(u.rate / bias(options.beta1)) * (first / (deviation + options.eps));
}

Tensor adam(Update& u, const AdamOptions& options) {
  return u.weight - adam_step(u, decayed_gradient(u, options.weight_decay.value_or(0)), options);
}

Tensor adamw(Update& u, const AdamOptions& options) {
  return u.weight * u.narrowed(1 - u.rate * options.weight_decay.value_or(0.01)) - adam_step(u, u.gradient, options);
}

void check(const AdamOptions& options) {
  check_fraction({{"beta1", options.beta1}, {"beta2", options.beta2}});
  check_not_negative({{"eps", options.eps}, {"weight_decay", options.weight_decay.value_or(0)}});
}

}  // namespace

SGD::SGD(const Rate& rate, const SGDOptions& options)
    : Optimizer("sgd", rate, [options](Update& u) { return sgd(u, options); }) {
  check_not_negative(
      {{"momentum", options.momentum}, {"dampening", options.dampening}, {"weight_decay", options.weight_decay}});
  if (options.nesterov && (options.momentum == 0 || options.dampening != 0))
    fail("nesterov needs a momentum above 0, and no dampening");
}

Adagrad::Adagrad(const Rate& rate, const AdagradOptions& options)
    : Optimizer("adagrad", rate, [options](Update& u) { return adagrad(u, options); }) {
  check_not_negative({{"lr_decay", options.lr_decay},
                      {"weight_decay", options.weight_decay},
                      {"initial_accumulator_value", options.initial_accumulator_value},
                      {"eps", options.eps}});
}

RMSProp::RMSProp(const Rate& rate, const RMSPropOptions& options)
    : Optimizer("rmsprop", rate, [options](Update& u) { return rmsprop(u, options); }) {
  check_fraction({{"alpha", options.alpha}});
  check_not_negative({{"eps", options.eps}, {"weight_decay", options.weight_decay}, {"momentum", options.momentum}});
}

Adam::Adam(const Rate& rate, const AdamOptions& options)
    : Optimizer("adam", rate, [options](Update& u) { return adam(u, options); }) {
  check(options);
}

AdamW::AdamW(const Rate& rate, const AdamOptions& options)
    : Optimizer("adamw", rate, [options](Update& u) { return adamw(u, options); }) {
  check(options);
}

}  // namespace regraft::optim
