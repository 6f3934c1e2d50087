#include "formats/onnx/lower/table.h"
#include "nn/all.h"

namespace regraft::onnx {
namespace {

using namespace ops;

using Kind = Activation::Kind;

Tensor elu(Tensor x, double alpha) { return Activation{Kind::elu, alpha}(x); }
Tensor swish(const OnnxNode& n) { return n.input(0) * sigmoid(n.attr("alpha", 1.0f) * n.input(0)); }

Tensor lower_gelu(const OnnxNode& n) {
  return gelu(n.input(0), n.choice<bool>("approximate", {{"none", false}, {"tanh", true}}));
}

Tensor selu(const OnnxNode& n) {
  const bool is_rounded = n.opset() < 6;
  const double alpha = n.attr("alpha", is_rounded ? 1.6732f : 1.67326319217681884765625f);
  return n.attr("gamma", is_rounded ? 1.0507f : 1.05070102214813232421875f) * elu(n.input(0), alpha);
}

Tensor celu(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const double alpha = n.attr("alpha", 1.0f);
  return where(x > 0, x, alpha * expm1(where(x > 0, 0, x) / alpha));
}

Tensor prelu(const OnnxNode& n) {
  const Tensor x = n.input(0);
  // Before broadcasting came in, a vector had a slope for each channel.
  const bool by_channel = n.opset() < 7 && n.input(1).rank() == 1 && x.rank() > 2;
  return where(x > 0, x, x * (by_channel ? per_channel(n.input(1), x) : n.input(1)));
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
  return x * n.attr("scale", 1.0f) + per_channel(bias, x);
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
    {"Relu", 1, [](const OnnxNode& n) { return relu(n.input(0)); }},
    {"Sigmoid", 1, [](const OnnxNode& n) { return sigmoid(n.input(0)); }},
    {"Softplus", 1, [](const OnnxNode& n) { return softplus(n.input(0)); }},
    {"Softsign", 1, [](const OnnxNode& n) { return Activation{Kind::softsign}(n.input(0)); }},
    {"LeakyRelu", 1,
     [](const OnnxNode& n) {
       return Activation{Kind::leaky_relu, n.attr("alpha", 0.01f)}(n.input(0));
     }},
    // Experimental before opset 10, but exported all the same.
    {"ThresholdedRelu", 1,
     [](const OnnxNode& n) {
       return Activation{Kind::thresholded_relu, n.attr("alpha", 1.0f)}(n.input(0));
     }},
    {"HardSigmoid", 1,
     [](const OnnxNode& n) {
       return Activation{Kind::hard_sigmoid, n.attr("alpha", 0.2f), n.attr("beta", 0.5f)}(n.input(0));
     }},
    {"HardSwish", 14,
     [](const OnnxNode& n) {
       return n.input(0) * Activation{Kind::hard_sigmoid, 1.0 / 6, 0.5}(n.input(0));
     }},
    {"Elu", 1, [](const OnnxNode& n) { return elu(n.input(0), n.attr("alpha", 1.0f)); }},
    {"Selu", 1, selu},
    {"Celu", 12, celu},
    {"PRelu", 1, prelu, Operands::all(), {1}},
    {"Shrink", 9, shrink},
    {"Mish", 18, [](const OnnxNode& n) { return n.input(0) * tanh(softplus(n.input(0))); }},
    {"Gelu", 20, lower_gelu},
    {"GeGLU", 29, [](const OnnxNode& n) { return lower_gelu(n) * n.input(1); }},
    {"Swish", 24, swish},
    {"SwiGLU", 28, [](const OnnxNode& n) { return swish(n) * n.input(1); }},

    // These never left the experimental stage, but models of 2018 have them.
    {"Affine", 1,
     [](const OnnxNode& n) {
       return Activation{Kind::affine, n.attr("alpha", 1.0f), n.attr("beta", 0.0f)}(n.input(0));
     }},
    {"ScaledTanh", 1,
     [](const OnnxNode& n) {
       return Activation{Kind::scaled_tanh, n.attr<double>("alpha"), n.attr<double>("beta")}(n.input(0));
     }},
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
