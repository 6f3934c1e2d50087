#pragma once

#include <optional>

#include "regraft/ops.h"

#pragma GCC visibility push(default)

/// Attribution methods, as Captum defines them. `score` holds one number for each example, and `x` is any tensor that
/// it is computed from, with the examples along its first axis. Each result is a tensor of their graph.
namespace regraft::explain {

/// Each example's entry in `outputs`, [batch, classes], for its class in `target`. By default that is the class which
/// it gets, and stays so while a method varies `x`; as does any integer behind a `stop_gradient`.
Tensor class_score(Tensor outputs, const std::optional<ops::Operand>& target = {});

/// The size of the gradient.
Tensor saliency(Tensor score, Tensor x);
/// The gradient, with its negative part dropped at each ReLU and ReLU6.
Tensor guided_backprop(Tensor score, Tensor x);
/// The mean saliency under Gaussian noise of this standard deviation.
Tensor smooth_grad(Tensor score, Tensor x, int64_t samples = 25, double noise = 0.15);

/// By the Gauss-Legendre rule.
Tensor integrated_gradients(Tensor score, Tensor x, const ops::Operand& baseline = 0, int64_t steps = 50);
/// With the rescale rule.
Tensor deep_lift(Tensor score, Tensor x, const ops::Operand& baseline = 0);
/// `baselines` has a row, like one example of `x`, for each of those to draw from.
Tensor gradient_shap(Tensor score, Tensor x, const ops::Operand& baselines, int64_t samples = 25);
/// For each example, by how much those three methods' attributions exceed the change of the score from the baseline.
Tensor convergence_delta(Tensor score, Tensor x, Tensor attributions, const ops::Operand& baseline = 0);

/// Has the shape of `layer`, with one channel. The defaults are `last_feature_map` and `channel_axis_of`.
Tensor grad_cam(Tensor score, Tensor layer = {}, std::optional<int64_t> channel_axis = {});

/// How far the score falls, on average, when a window over an element is set to `baseline`. `window` and `strides` have
/// an entry for each axis of one example, and strides are 1 by default. `x` may hold integers, such as tokens.
Tensor occlusion(Tensor score, Tensor x, const Shape& window, const Shape& strides = {},
                 const ops::Operand& baseline = 0);

// What the methods ask of the compiler.

/// The gradient of `guided_backprop`, or null without a path.
Tensor guided_gradient(Tensor y, Tensor x);
/// DeepLIFT's: the gradient, but with the slope of each nonlinearity's chord from where it is when `x` is `reference`
/// and the `held` tensors stay. Null without a path. A nonlinearity that has no rule is an error when it is compiled.
Tensor multipliers(Tensor y, Tensor x, Tensor reference, const Tensors& held = {});
/// The last tensor before `score` that has the resolution of the last convolution. Inlines the calls that hide it.
Tensor last_feature_map(Tensor score);
/// As the convolution or the linear layer that `layer` comes from has it.
int64_t channel_axis_of(Tensor layer);

}  // namespace regraft::explain

#pragma GCC visibility pop
