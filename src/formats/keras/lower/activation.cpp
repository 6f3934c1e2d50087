// Activations. The same functions serve the option `activation`, keras.ops and tf.nn, and read their own options.
#include "formats/keras/lower/common.h"

namespace regraft::keras {
namespace {

using namespace ops;

Tensor leak(const Call& n) { return leaky_relu(n.x(), n.number(n.whichever({"negative_slope", "alpha"}), 0.2)); }

Tensor general_relu(const Call& n) {
  const Tensor x = n.x();
  const double slope = n.number("negative_slope", 0);
  const double threshold = n.number("threshold", 0);
  if (slope != 0 && threshold == 0 && !n.has("max_value")) return leaky_relu(x, slope);
  Tensor y = threshold == 0 ? relu(x) : where(x > threshold, x, 0);
  if (n.has("max_value"))
    y = threshold == 0 && n.number("max_value") == 6 ? relu6(x) : clip(y, 0, n.number("max_value"));
  return slope == 0 ? y : y - slope * relu(threshold - x);
}

Tensor lower_elu(const Call& n) { return elu(n.x(), n.number("alpha", 1), n.number("alpha", 1) == 1); }

Tensor hard_sigmoid(const Call& n) { return n.is_keras2() ? clip(0.2 * n.x() + 0.5, 0, 1) : relu6(n.x() + 3) / 6; }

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

constexpr Lowering kActivationFunctions[] = {
    {"linear", unchanged},
    {"relu", unary<relu>},
    {"re_lu", general_relu, "negative_slope max_value threshold"},
    {"relu6", unary<relu6>},
    {"leaky_relu", leak, "negative_slope alpha"},
    {"elu", lower_elu, "alpha"},
    {"celu", [](const Call& n) { return celu(n.x(), n.number("alpha", 1)); }, "alpha"},
    {"selu", unary<selu>},
    {"gelu", [](const Call& n) { return gelu(n.x(), n.flag("approximate")); }, "approximate"},
    {"silu swish", [](const Call& n) { return silu(n.x()); }},
    {"hard_silu hard_swish", [](const Call& n) { return n.x() * relu6(n.x() + 3) / 6; }},
    {"mish", unary<mish>},
    {"glu", glu, "axis"},
    {"sigmoid", unary<sigmoid>},
    {"hard_sigmoid", hard_sigmoid},
    {"log_sigmoid", [](const Call& n) { return -softplus(-n.x()); }},
    {"sparse_sigmoid", unary<sparse_sigmoid>},
    {"tanh", unary<tanh>},
    {"hard_tanh", [](const Call& n) { return clip(n.x(), -1, 1); }},
    {"softsign", unary<softsign>},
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
  return masked_softmax(n.x(), softmax_mask(n, n.tensor("mask"), n.x(), "robust_masking"),
                        n.integers("axis", axis_range(0, n.x().rank())));
}

constexpr Lowering kActivationLayers[] = {
    {"Activation", [](const Call& n) { return identity(activate(n, n.x())); }, "activation",
     [](const Config& config, Masks masks) {
       return (config.word("activation", "linear") == "linear" ? returns_input : passes_mask)(config, masks);
     }},
    {"ReLU", general_relu, "max_value negative_slope threshold", passes_mask},
    {"LeakyReLU", leak, "negative_slope alpha", passes_mask},
    {"PReLU", [](const Call& n) { return relu(n.x()) - n.weight("alpha") * relu(-n.x()); }, "shared_axes", passes_mask,
     [](const Config&) { return Weights{{"alpha"}}; }},
    {"ELU", lower_elu, "alpha", passes_mask},
    {"ThresholdedReLU", [](const Call& n) { return where(n.x() > n.number("theta"), n.x(), 0); }, "theta", passes_mask},
    {"Softmax", softmax_layer, "mask axis robust_masking", reads_and_passes_mask},
};

}  // namespace

Lowerings activation_functions() { return kActivationFunctions; }
Lowerings activation_layers() { return kActivationLayers; }

}  // namespace regraft::keras
