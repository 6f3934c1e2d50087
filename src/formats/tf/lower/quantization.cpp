// The rounding that quantization-aware training simulates, with its straight-through gradients, and stored levels.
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

/// A scalar, or a vector along the attribute `axis`, to broadcast against `x`.
Tensor bound_for(const TfNode& n, Tensor x, Tensor bound) {
  const int64_t axis = n.attr("axis", -1);
  return axis == -1 ? to_scalar(bound) : along_axes(bound, {wrap_axis(axis, x.rank())}, x);
}

/// The part of `kept` where `x` lies between the bounds that follow it among the inputs.
Tensor where_in_range(const TfNode& n, int input, Tensor kept) {
  const Tensor x = n.input(input);
  return where((x >= bound_for(n, x, n.input(input + 1))) & (x <= bound_for(n, x, n.input(input + 2))), kept, 0);
}

Tensor quantize_and_dequantize(const TfNode& n) {
  const Tensor x = n.input(0);
  const bool is_third = n.op().ends_with("V3");
  Tensor low;
  Tensor high;
  const bool is_given = n.attr("range_given", is_third);
  if (!is_given) {
    const int64_t axis = n.attr("axis", -1);
    const Over others = axis == -1 ? Over() : all_but({wrap_axis(axis, x.rank())}, x.rank());
    low = min(x, others, keep_dims);
    high = max(x, others, keep_dims);
  } else {
    const auto bound = [&](int input, const char* name) {
      return n.inputs().size() > 1 ? bound_for(n, x, n.input(input))
                                   : to_tensor(n.graph(), n.attr(name, 0.0), x.dtype());
    };
    low = bound(1, "input_min");
    high = bound(2, "input_max");
    require(x, all(low <= high), "the range ends before it starts");
  }
  const Tensor rounded =
      round_to_levels(x, low, high,
                      {is_third ? n.input(3) : to_indices(n.graph(), n.attr("num_bits", 8)),
                       n.attr("signed_input", true), n.attr("narrow_range", false),
                       n.choice<bool>("round_mode", {{"HALF_TO_EVEN", false}, {"HALF_UP", true}}), is_given});
  // Only the last version stops the gradient outside the bounds, and it does so even if it measures its own.
  return straight_through(rounded, n.op().ends_with("V4") ? where_in_range(n, 0, x) : x);
}

Tensors quantize_and_dequantize_grad(const TfNode& n) {
  return {where_in_range(n, 1, n.input(0)), zeros_like(n.input(2)), zeros_like(n.input(3))};
}

/// Of weights that are stored as levels, between two bounds.
Tensor dequantize_levels(const TfNode& n) {
  const Tensor levels = n.input(0);
  if (!is_integer(levels.dtype())) fail("expected quantised levels, got {}", levels);
  const Tensor low = bound_for(n, levels, n.input(1));
  const Tensor high = bound_for(n, levels, n.input(2));
  const double first = lowest_value(levels.dtype()).to_doubles()[0];
  const double last = highest_value(levels.dtype()).to_doubles()[0];
  Tensor step = (high - low) / (last - first);
  Tensor start = low - first * step;
  enum class Mode : uint8_t { combined, rounded, scaled };
  const Mode mode = n.choice<Mode>(
      "mode", {{"MIN_COMBINED", Mode::combined}, {"MIN_FIRST", Mode::rounded}, {"SCALED", Mode::scaled}});
  // The lower bound moves to a multiple of the step, so that zero is a level.
  if (mode == Mode::rounded) start = where(step > 0, (sign(low) * floor(abs(low) / step + 0.5) - first) * step, low);
  if (mode == Mode::scaled) {
    step = first < 0 ? maximum(low / (first + n.attr("narrow_range", false)), high / last) : high / last;
    start = {};
  }
  return as(scale_and_shift(cast(levels, DType::float32), step, start), n.dtype("dtype", DType::float32));
}

constexpr std::string_view kGradients = "backprops_wrt_input backprop_wrt_min backprop_wrt_max";

constexpr Lowering kQuantization[] = {
    {"FakeQuantWithMinMaxArgs", with_args},
    {"FakeQuantWithMinMaxArgsGradient", with_args_gradient},
    {"FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel", with_vars, kAllInputs, {}, "~c,c,c"},
    {"FakeQuantWithMinMaxVarsGradient", with_vars_gradient, kAllInputs, kGradients},
    {"FakeQuantWithMinMaxVarsPerChannelGradient", with_vars_gradient, kAllInputs, kGradients},
    {"QuantizeAndDequantize QuantizeAndDequantizeV2 QuantizeAndDequantizeV3", quantize_and_dequantize, {0}},
    {"Dequantize", dequantize_levels, kNoInputs},
    {"QuantizeAndDequantizeV4", quantize_and_dequantize, {0}},
    {"QuantizeAndDequantizeV4Grad",
     quantize_and_dequantize_grad,
     {0},
     "input_backprop input_min_backprop input_max_backprop"},
};

}  // namespace

Lowerings quantization_lowerings() { return kQuantization; }

}  // namespace regraft::tf
