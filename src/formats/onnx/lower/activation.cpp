#include "formats/onnx/activations.h"
#include "formats/onnx/lower/table.h"
#include "nn/all.h"

namespace regraft::onnx {
namespace {

using namespace ops;

/// Those that a recurrent layer can name too.
Tensor named_activation(const OnnxNode& n) {
  auto [name, activation, parameters] = *std::ranges::find(kNamedActivations, n.op(), &NamedActivation::name);
  if (parameters > 0) activation.alpha = n.attr("alpha", static_cast<float>(activation.alpha));
  if (parameters > 1) activation.beta = n.attr("beta", static_cast<float>(activation.beta));
  return activation(n.input(0));
}
Tensor swish(const OnnxNode& n) { return silu(n.input(0), n.attr("alpha", 1.0f)); }

Tensor lower_gelu(const OnnxNode& n) {
  return gelu(n.input(0), n.choice<bool>("approximate", {{"none", false}, {"tanh", true}}));
}

Tensor lower_selu(const OnnxNode& n) {
  const bool is_rounded = n.opset() < 6;
  const double alpha = n.attr("alpha", is_rounded ? 1.6732f : 1.67326319217681884765625f);
  return n.attr("gamma", is_rounded ? 1.0507f : 1.05070102214813232421875f) * elu(n.input(0), alpha);
}

Tensor prelu(const OnnxNode& n) {
  const Tensor x = n.input(0);
  // Before broadcasting came in, a vector had a slope for each channel.
  const bool by_channel = n.opset() < 7 && n.input(1).rank() == 1 && x.rank() > 2;
  return leaky_relu(x, by_channel ? align_with_axis(n.input(1), 1, x.rank()) : n.input(1));
}

Tensor shrink(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const double bias = n.attr("bias", 0.0f);
  const double bound = n.attr("lambd", 0.5f);
  return as(where(x < -bound, x + bias, where(x > bound, x - bias, 0)), x.dtype());
}

Tensor image_scaler(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const Tensor bias = to_tensor(n.graph(), Array(n.attr<std::vector<double>>("bias")), x.dtype());
  return x * n.attr("scale", 1.0f) + align_with_axis(bias, 1, x.rank());
}

Tensor hardmax(Tensor x, int64_t axis) {
  return cast(equal(iota_along(x, axis), argmax(x, axis, keep_dims)), x.dtype());
}

/// Before opset 13, all axes from `axis` onwards count as one.
template <Tensor (*Function)(Tensor, int64_t)>
Tensor over_trailing_axes(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const int64_t axis = n.attr("axis", 1);
  if (axis == -1 || axis == x.rank() - 1) return Function(x, axis);
  return reshape(Function(flatten_2d(x, axis), 1), shape_of(x));
}

template <Tensor (*Function)(Tensor, int64_t)>
Tensor over_axis(const OnnxNode& n) {
  return Function(n.input(0), n.attr("axis", -1));
}

constexpr Lowering kActivations[] = {
    // ThresholdedRelu was experimental before opset 10, but exported all the same.
    {"Relu Sigmoid Softplus Softsign LeakyRelu ThresholdedRelu HardSigmoid Elu", 1, named_activation},
    {"HardSwish", 14, [](const OnnxNode& n) { return n.input(0) * clip(1.0 / 6 * n.input(0) + 0.5, 0, 1); }},
    {"Selu", 1, lower_selu},
    {"Celu", 12, [](const OnnxNode& n) { return celu(n.input(0), n.attr("alpha", 1.0f)); }},
    {"PRelu", 1, prelu, kAllInputs, {1}},
    {"Shrink", 9, shrink},
    {"Mish", 18, unary<mish>},
    {"Gelu", 20, lower_gelu},
    {"GeGLU", 29, [](const OnnxNode& n) { return lower_gelu(n) * n.input(1); }},
    {"Swish", 24, swish},
    {"SwiGLU", 28, [](const OnnxNode& n) { return swish(n) * n.input(1); }},

    // These never left the experimental stage, but models of 2018 have them.
    {"Affine", 1, named_activation},
    {"ScaledTanh", 1,
     [](const OnnxNode& n) { return n.attr<double>("alpha") * tanh(n.attr<double>("beta") * n.input(0)); }},
    {"ParametricSoftplus", 1,
     [](const OnnxNode& n) { return n.attr<double>("alpha") * softplus(n.attr<double>("beta") * n.input(0)); }},
    {"Scale", 1, [](const OnnxNode& n) { return n.attr("scale", 1.0f) * n.input(0); }},
    {"ImageScaler", 1, image_scaler},

    {"Softmax", 1, over_trailing_axes<softmax>},
    {"Softmax", 13, over_axis<softmax>},
    {"LogSoftmax", 1, over_trailing_axes<log_softmax>},
    {"LogSoftmax", 13, over_axis<log_softmax>},
    {"Hardmax", 1, over_trailing_axes<hardmax>},
    {"Hardmax", 13, over_axis<hardmax>},
};

}  // namespace

Lowerings activation_lowerings() { return kActivations; }

}  // namespace regraft::onnx
