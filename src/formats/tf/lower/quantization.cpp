// The rounding that quantization-aware training simulates, with its straight-through gradients.
#include "nn/quantization.h"

#include "formats/tf/lower/common.h"
#include "formats/tf/lower/derivatives.h"

namespace regraft::tf {
namespace {

using namespace ops;

/// `low` and `high` are scalars, or vectors over the last axis.
Tensor quantize_between(const TfNode& n, Tensor x, Tensor low, Tensor high) {
  const int64_t bits = n.attr("num_bits", 8);
  if (bits < 2 || bits > 16) fail("expected from 2 to 16 bits, got {}", bits);
  return fake_quantize(x, low, high, n.attr("narrow_range", false) ? 1 : 0, (1 << bits) - 1);
}

Tensor quantize_by_attributes(const TfNode& n, Tensor x) {
  const auto bound = [&](const char* name, double fallback) {
    return to_tensor(n.graph(), n.attr(name, fallback), x.dtype());
  };
  return quantize_between(n, x, bound("min", -6), bound("max", 6));
}

Tensor with_args(const TfNode& n) { return quantize_by_attributes(n, n.input(0)); }
Tensor with_vars(const TfNode& n) { return quantize_between(n, n.input(0), n.input(1), n.input(2)); }

Tensor with_args_gradient(const TfNode& n) {
  return pull_back(n.input(1), n.input(0), [&](Tensor x) { return quantize_by_attributes(n, x); });
}

Tensors with_vars_gradient(const TfNode& n) {
  const Tensor grad = n.input(0);
  const Tensor x = n.input(1);
  const Tensor low = n.input(2);
  const Tensor high = n.input(3);
  return {pull_back(x, grad, [&](Tensor varied) { return quantize_between(n, varied, low, high); }),
          pull_back(low, grad, [&](Tensor varied) { return quantize_between(n, x, varied, high); }),
          pull_back(high, grad, [&](Tensor varied) { return quantize_between(n, x, low, varied); })};
}

constexpr std::string_view kGradients = "backprops_wrt_input backprop_wrt_min backprop_wrt_max";

constexpr Lowering kQuantization[] = {
    {"FakeQuantWithMinMaxArgs", with_args},
    {"FakeQuantWithMinMaxArgsGradient", with_args_gradient},
    {"FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel", with_vars, kAllInputs, {}, "~c,c,c"},
    {"FakeQuantWithMinMaxVarsGradient", with_vars_gradient, kAllInputs, kGradients},
    {"FakeQuantWithMinMaxVarsPerChannelGradient", with_vars_gradient, kAllInputs, kGradients},
};

}  // namespace

Lowerings quantization_lowerings() { return kQuantization; }

}  // namespace regraft::tf
