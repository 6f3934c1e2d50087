#pragma once

#include "ops/builder.h"

// The activations that are formulas in the primitive ones, and dropout.
namespace regraft::ops {

Tensor leaky_relu(Tensor x, const Operand& slope);
/// Its slope at 0 is `alpha`, as in PyTorch, or with `linear_at_zero` 1, as in TensorFlow.
Tensor elu(Tensor x, double alpha, bool linear_at_zero = false);
Tensor celu(Tensor x, double alpha);
Tensor softsign(Tensor x);
Tensor mish(Tensor x);
/// `x * sigmoid(alpha * x)`, also called swish.
Tensor silu(Tensor x, double alpha = 1);

inline constexpr double kSeluScale = 1.0507009873554805;
inline constexpr double kSeluAlpha = 1.6732632423543772;
inline Tensor selu(Tensor x) { return kSeluScale * elu(x, kSeluAlpha, true); }

/// An activation as data, for the parameters of an op.
struct Activation {
  enum class Kind : uint8_t {
    sigmoid,
    tanh,
    relu,
    softsign,
    softplus,
    affine,            ///< alpha * x + beta
    leaky_relu,        ///< x above zero, else alpha * x
    thresholded_relu,  ///< x above alpha, else 0
    scaled_tanh,       ///< alpha * tanh(beta * x)
    hard_sigmoid,      ///< alpha * x + beta, clipped to [0, 1]
    elu,               ///< x above zero, else alpha * (exp(x) - 1)
  };
  Kind kind;
  double alpha = 0;
  double beta = 0;

  bool operator==(const Activation&) const = default;
  Tensor operator()(Tensor x) const;
};

std::string to_string(const Activation& activation);

struct Dropped {
  Tensor values;
  Tensor is_kept;
};

/// Zeroes a share of the elements and scales up the others. `shape`, that of the noise, is by default that of `x`.
Dropped apply_dropout(Tensor x, const Operand& rate, Tensor shape = {}, std::optional<int64_t> seed = {});

}  // namespace regraft::ops
