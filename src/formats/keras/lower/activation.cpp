// Activations. The same functions serve the option `activation`, keras.ops and tf.nn, and read their own options.
#include "formats/keras/lower/common.h"

namespace regraft::keras {
namespace {

using namespace ops;

Tensor relu6(const Call& n, Tensor x) { return n.tensorflow("Relu6", {x}); }
Tensor leak(const Call& n, double slope) { return n.tensorflow("LeakyRelu", {n.x()}, {{"alpha", slope}}); }
Tensor leaky_relu(const Call& n) { return leak(n, n.number(n.whichever({"negative_slope", "alpha"}), 0.2)); }

Tensor general_relu(const Call& n) {
  const Tensor x = n.x();
  const double slope = n.number("negative_slope", 0);
  const double threshold = n.number("threshold", 0);
  if (slope != 0 && threshold == 0 && !n.has("max_value")) return leak(n, slope);
  Tensor y = threshold == 0 ? relu(x) : where(x > threshold, x, 0);
  if (n.has("max_value"))
    y = threshold == 0 && n.number("max_value") == 6 ? relu6(n, x) : clip(y, 0, n.number("max_value"));
  return slope == 0 ? y : y - slope * relu(threshold - x);
}

Tensor elu(const Call& n) {
  const Tensor y = n.tensorflow("Elu", {n.x()});
  const double alpha = n.number("alpha", 1);
  return alpha == 1 ? y : where(n.x() > 0, y, alpha * y);
}

Tensor celu(const Call& n) {
  const double alpha = n.number("alpha", 1);
  const Tensor is_negative = n.x() < 0;
  return where(is_negative, alpha * expm1(where(is_negative, n.x(), 0) / alpha), n.x());
}

Tensor hard_sigmoid(const Call& n) { return n.is_keras2() ? clip(0.2 * n.x() + 0.5, 0, 1) : relu6(n, n.x() + 3) / 6; }

Tensor glu(const Call& n) {
  const Tensors halves = split(n.x(), 2, n.integer("axis", -1));
  return halves[0] * sigmoid(halves[1]);
}

Tensor soft_shrink(const Call& n) {
  const double threshold = n.number("threshold", 0.5);
  return n.x() - clip(n.x(), -threshold, threshold);
}

Tensor sparse_plus(Tensor x) { return where(x <= -1, 0, where(x < 1, square(x + 1) / 4, x)); }
Tensor sparse_sigmoid(Tensor x) { return where(x <= -1, 0, where(x >= 1, 1, (x + 1) / 2)); }

/// Without an axis, keras.ops takes all elements together. TensorFlow and the option `activation` take the last.
template <Tensor (*Function)(Tensor, int64_t)>
Tensor along_axis(const Call& n) {
  if (n.has("axis") || n.is_keras2() || !n.prefix().empty()) return Function(n.x(), n.integer("axis", -1));
  return reshape(Function(reshape(n.x(), {-1}), 0), shape_of(n.x()));
}

/// The nearest point whose elements are not negative and add up to 1.
Tensor sparsemax(const Call& n) {
  const int64_t axis = n.integer("axis", -1);
  const Tensor sorted = -sort(-n.x(), axis);
  const Tensor is_in_support = sorted * (iota_along(sorted, axis) + 1) > cumsum(sorted, axis) - 1;
  const Tensor total = sum(where(is_in_support, sorted, 0), {axis}, keep_dims);
  return relu(n.x() - (total - 1) / sum(is_in_support, {axis}, keep_dims));
}

constexpr Lowering kFunctions[] = {
    {"linear", unchanged},
    {"relu", unary<relu>},
    {"re_lu", general_relu, "negative_slope max_value threshold"},
    {"relu6", [](const Call& n) { return relu6(n, n.x()); }},
    {"leaky_relu", leaky_relu, "negative_slope alpha"},
    {"elu", elu, "alpha"},
    {"celu", celu, "alpha"},
    {"selu", [](const Call& n) { return n.tensorflow("Selu", {n.x()}); }},
    {"gelu", [](const Call& n) { return gelu(n.x(), n.flag("approximate")); }, "approximate"},
    {"silu swish", [](const Call& n) { return n.x() * sigmoid(n.x()); }},
    {"hard_silu hard_swish", [](const Call& n) { return n.x() * relu6(n, n.x() + 3) / 6; }},
    {"mish", [](const Call& n) { return n.x() * tanh(softplus(n.x())); }},
    {"glu", glu, "axis"},
    {"sigmoid", unary<sigmoid>},
    {"hard_sigmoid", hard_sigmoid},
    {"log_sigmoid", [](const Call& n) { return -softplus(-n.x()); }},
    {"sparse_sigmoid", unary<sparse_sigmoid>},
    {"tanh", unary<tanh>},
    {"hard_tanh", [](const Call& n) { return clip(n.x(), -1, 1); }},
    {"softsign", [](const Call& n) { return n.tensorflow("Softsign", {n.x()}); }},
    {"softplus", unary<softplus>},
    {"sparse_plus", unary<sparse_plus>},
    {"squareplus", [](const Call& n) { return (n.x() + sqrt(square(n.x()) + n.number("b", 4))) / 2; }, "b"},
    {"exponential exp", unary<exp>},
    {"tanh_shrink", [](const Call& n) { return n.x() - tanh(n.x()); }},
    {"soft_shrink", soft_shrink, "threshold"},
    {"hard_shrink", [](const Call& n) { return where(abs(n.x()) > n.number("threshold", 0.5), n.x(), 0); },
     "threshold"},
    {"threshold", [](const Call& n) { return where(n.x() > n.number("threshold"), n.x(), n.number("default_value")); },
     "threshold default_value"},
    {"softmax softmax_v2", along_axis<softmax>, "axis"},
    {"log_softmax log_softmax_v2", along_axis<log_softmax>, "axis"},
    {"sparsemax", sparsemax, "axis"},
};

Tensor softmax_layer(const Call& n) {
  return masked_softmax(n.x(), n.integers("axis", axis_range(0, n.x().rank())), n.tensor("mask"),
                        softmax_style(n, "robust_masking"));
}

constexpr Lowering kLayers[] = {
    {"Activation", [](const Call& n) { return identity(activate(n, n.x())); }, "activation",
     [](const Config& config, Masks masks) {
       return (config.word("activation", "linear") == "linear" ? returns_input : passes_mask)(config, masks);
     }},
    {"ReLU", general_relu, "max_value negative_slope threshold", passes_mask},
    {"LeakyReLU", leaky_relu, "negative_slope alpha", passes_mask},
    {"PReLU", [](const Call& n) { return relu(n.x()) - n.weight("alpha") * relu(-n.x()); }, "shared_axes", passes_mask,
     [](const Config&) { return Weights{{"alpha"}}; }},
    {"ELU", elu, "alpha", passes_mask},
    {"ThresholdedReLU", [](const Call& n) { return where(n.x() > n.number("theta"), n.x(), 0); }, "theta", passes_mask},
    {"Softmax", softmax_layer, "mask axis robust_masking", reads_and_passes_mask},
};

}  // namespace

Lowerings activation_functions() { return kFunctions; }
Lowerings activation_layers() { return kLayers; }

}  // namespace regraft::keras
