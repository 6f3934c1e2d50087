#include "nn/activation.h"

#include "ops/operands.h"
#include "ops/state.h"

namespace regraft::ops {

Tensor leaky_relu(Tensor x, const Operand& slope) { return where(x > 0, x, x * slope); }

// The exponential is kept from large inputs, where its overflow would spoil the gradient.
Tensor elu(Tensor x, double alpha, bool linear_at_zero) {
  return linear_at_zero ? where(x < 0, alpha * expm1(minimum(x, 0)), x)
                        : where(x > 0, x, alpha * expm1(where(x > 0, 0, x)));
}

Tensor celu(Tensor x, double alpha) { return where(x > 0, x, alpha * expm1(where(x > 0, 0, x) / alpha)); }
Tensor softsign(Tensor x) { return x / (1 + abs(x)); }
Tensor mish(Tensor x) { return x * tanh(softplus(x)); }
Tensor silu(Tensor x, double alpha) { return x * sigmoid(alpha == 1 ? x : alpha * x); }

Tensor Activation::operator()(Tensor x) const {
  switch (kind) {
    case Kind::sigmoid: return sigmoid(x);
    case Kind::tanh: return tanh(x);
    case Kind::relu: return relu(x);
    case Kind::softsign: return softsign(x);
    case Kind::softplus: return softplus(x);
    case Kind::affine: return alpha * x + beta;
    case Kind::leaky_relu: return leaky_relu(x, alpha);
    case Kind::thresholded_relu: return where(x > alpha, x, 0);
    case Kind::scaled_tanh: return alpha * tanh(beta * x);
    case Kind::hard_sigmoid: return clip(alpha * x + beta, 0, 1);
    default: return elu(x, alpha);
  }
}

std::string to_string(const Activation& activation) {
  constexpr const char* kNames[] = {"sigmoid",     "tanh",         "relu",       "softsign",
                                    "softplus",    "affine",       "leaky_relu", "thresholded_relu",
                                    "scaled_tanh", "hard_sigmoid", "elu"};
  const std::string name = kNames[static_cast<int>(activation.kind)];
  return activation.kind < Activation::Kind::affine ? name
                                                    : text("{}({}, {})", name, activation.alpha, activation.beta);
}

Dropped apply_dropout(Tensor x, const Operand& rate, Tensor shape, std::optional<int64_t> seed) {
  const Tensor share = stop_gradient(to_tensor(graph_of(x), rate, promote(x.dtype(), DType::float32)));
  const Tensor is_kept = random_uniform(graph_of(x), shape ? shape : shape_of(x), share.dtype(), seed) >= share;
  return {where(is_kept, x * as(where(share < 1, 1 / (1 - share), 0), to_float(x).dtype()), 0), is_kept};
}

}  // namespace regraft::ops
