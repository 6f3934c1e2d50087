// Activations, biases and losses.
#include "formats/tf/lower/common.h"
#include "formats/tf/lower/derivatives.h"
#include "nn/cross_entropy.h"

namespace regraft::tf {
namespace {

using namespace ops;

Tensor leaky_relu_grad(const TfNode& n) { return where(n.input(1) > 0, n.input(0), n.input(0) * n.attr("alpha", 0.2)); }
Tensor relu_grad(Tensor grad, Tensor x) { return where(x > 0, grad, 0); }
Tensor relu6_grad(Tensor grad, Tensor x) { return where((x > 0) & (x < 6), grad, 0); }
Tensor elu_grad(Tensor grad, Tensor y) { return where(y < 0, grad * (y + 1), grad); }
Tensor selu_grad(Tensor grad, Tensor y) { return grad * where(y < 0, y + kSeluScale * kSeluAlpha, kSeluScale); }
Tensor softplus_grad(Tensor grad, Tensor x) { return grad * sigmoid(x); }
Tensor softsign_grad(Tensor grad, Tensor x) { return grad / square(1 + abs(x)); }

Tensor bias_add(const TfNode& n) {
  const Tensor x = n.input(0);
  const Tensor bias = with_rank(n.input(1), 1, "the bias");
  return x + (x.has_rank() || has_channels_first(n) ? along_axes(bias, {channel_axis(n)}, x) : bias);
}

Tensor bias_add_grad(const TfNode& n) { return sum(n.input(0), all_but({channel_axis(n)}, n.input(0).rank())); }

Tensor l2_loss(Tensor x) { return sum(square(x)) * 0.5; }

/// TensorFlow takes each row of labels to add up to 1, so its gradient is softmax - labels even for other rows.
Tensors dense_cross_entropy(const TfNode& n) {
  const Tensor labels = n.input(1);
  const Tensor logits = with_rank(broadcast_to(n.input(0), shape_of(n.input(0) + labels)), 2, "the logits");
  const Tensor loss = cross_entropy(logits, broadcast_to(labels, shape_of(logits)));
  const Tensor missing_mass = stop_gradient(1 - sum(broadcast_to(labels, shape_of(logits)), {1}));
  return {differentiate_as(loss, loss + missing_mass * logsumexp(logits, {1})), softmax(logits) - labels};
}

Tensors sparse_cross_entropy(const TfNode& n) {
  const Tensor logits = with_rank(n.input(0), 2, "the logits");
  const Tensor labels = checked_indices(with_rank(n.input(1), 1, "the labels"));
  return {cross_entropy(logits, labels), softmax(logits) - one_hot(labels, dim_of(logits, 1), logits.dtype())};
}

constexpr Lowering kActivations[] = {
    {"Relu", unary<relu>},
    {"Relu6", unary<relu6>},
    {"LeakyRelu", [](const TfNode& n) { return leaky_relu(n.input(0), n.attr("alpha", 0.2)); }},
    {"Elu", [](const TfNode& n) { return elu(n.input(0), 1, true); }},
    {"Selu", unary<selu>},
    {"Softplus", unary<softplus>},
    {"Softsign", unary<softsign>},
    {"ReluGrad", binary<relu_grad>, kAllInputs, {}, "*,*"},
    {"Relu6Grad", binary<relu6_grad>, kAllInputs, {}, "*,*"},
    {"LeakyReluGrad", leaky_relu_grad, kAllInputs, {}, "*,*"},
    {"EluGrad", binary<elu_grad>, kAllInputs, {}, "*,*"},
    {"SeluGrad", binary<selu_grad>, kAllInputs, {}, "*,*"},
    {"SoftplusGrad", binary<softplus_grad>, kAllInputs, {}, "*,*"},
    {"SoftsignGrad", binary<softsign_grad>, kAllInputs, {}, "*,*"},
    {"Softmax", [](const TfNode& n) { return softmax(n.input(0)); }},
    {"LogSoftmax", [](const TfNode& n) { return log_softmax(n.input(0)); }},
    {"BiasAdd BiasAddV1", bias_add},
    {"BiasAddGrad", bias_add_grad},
    {"L2Loss", unary<l2_loss>},
    {"SoftmaxCrossEntropyWithLogits", dense_cross_entropy, kAllInputs, "loss backprop"},
    {"SparseSoftmaxCrossEntropyWithLogits", sparse_cross_entropy, {0}, "loss backprop"},
};

}  // namespace

Lowerings activation_lowerings() { return kActivations; }

}  // namespace regraft::tf
