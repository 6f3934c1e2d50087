#pragma once

#include "regraft/ops.h"

/// The layers of a network, with the arguments of PyTorch's `torch.nn.functional`. Images are channels first.
#pragma GCC visibility push(default)

namespace regraft::ops {

using OptionalOperand = std::optional<Operand>;

/// Over the last axes, whose sizes are `normalized_shape`.
Tensor layer_norm(Tensor input, const Shape& normalized_shape, const OptionalOperand& weight = {},
                  const OptionalOperand& bias = {}, double eps = 1e-5);
/// `eps` is by default the machine epsilon of float32, or of float64 for that dtype.
Tensor rms_norm(Tensor input, const Shape& normalized_shape, const OptionalOperand& weight = {},
                std::optional<double> eps = {});
Tensor group_norm(Tensor input, int64_t num_groups, const OptionalOperand& weight = {},
                  const OptionalOperand& bias = {}, double eps = 1e-5);
/// In training it uses the batch's statistics, and moves the running ones if they are variables. Those get no gradient.
/// Without `training` it follows the mode of each run, unless it is frozen or has no running statistics.
Tensor batch_norm(Tensor input, const OptionalOperand& running_mean, const OptionalOperand& running_var,
                  const OptionalOperand& weight = {}, const OptionalOperand& bias = {},
                  std::optional<bool> training = {}, double momentum = 0.1, double eps = 1e-5);

/// Without `training` it follows the mode of each run.
Tensor dropout(Tensor input, double p = 0.5, std::optional<bool> training = {});

/// `scaled_dot_product_attention`, on [..., steps, features]. From rank 4 on, `k` and `v` may have fewer heads than
/// `q`. A boolean mask is true where a key is seen, and a float one is added. A query that sees no key gives zeros.
Tensor attention(const Operand& q, const Operand& k, const Operand& v, const OptionalOperand& mask = {},
                 bool causal = false, std::optional<double> scale = {});

/// `weight` is [input channels, output channels / groups, kernel...]. Each list has one entry, or one for each
/// spatial axis.
Tensor conv_transpose(const Operand& input, const Operand& weight, const OptionalOperand& bias = {},
                      const Shape& stride = {1}, const Shape& padding = {0}, const Shape& output_padding = {0},
                      int64_t groups = 1, const Shape& dilation = {1});

/// What lies outside an image.
enum class Outside : uint8_t { zeros, border, reflection };

/// `grid` is [batch, output spatial..., coordinates], with coordinates from -1 to 1 and that of the last axis first.
Tensor grid_sample(const Operand& input, const Operand& grid, Interpolation mode = Interpolation::linear,
                   Outside padding_mode = Outside::zeros, bool align_corners = false);

}  // namespace regraft::ops

#pragma GCC visibility pop
