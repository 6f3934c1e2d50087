// Several core ops that ONNX has one op for.
#include <algorithm>

#include "formats/onnx/raise/table.h"
#include "nn/regularization.h"
#include "ops/elementwise.h"
#include "ops/reduction.h"
#include "ops/shape.h"
#include "ops/training.h"
#include "passes/patterns.h"

namespace regraft::onnx {
namespace {

using namespace ops;

/// The inputs of an ONNX op that scale and shift its result, or 0 if it has none.
struct Affine {
  std::string_view op;
  size_t scale;
  size_t bias;
};

constexpr Affine kAffine[] = {{"Conv", 0, 2},
                              {"ConvTranspose", 0, 2},
                              {"MatMul", 0, 2},
                              {"Gemm", 0, 2},
                              {"BatchNormalization", 1, 2},
                              {"InstanceNormalization", 1, 2},
                              {"LayerNormalization", 1, 2},
                              {"RMSNormalization", 1, 0}};

/// Moves a factor or a term into the layer that it is applied to.
Tensor into_layer(const CoreNode& n, Tensor result, Tensor operand) {
  const ir::Node& layer = result->producer();
  const auto* affine = std::ranges::find(kAffine, layer.op, &Affine::op);
  if (!layer.is(standard_op) || affine == std::end(kAffine) || result->users().size() > 1) return {};
  const bool scales = n.node().is(multiply_op);
  const size_t slot = scales ? affine->scale : affine->bias;
  Tensors inputs = layer.inputs();
  const auto is_unused = [&](size_t i, int neutral) {
    return i == 0 || i >= inputs.size() || filling_of(inputs[i]) == neutral;
  };
  if (slot == 0 || !is_unused(affine->bias, 0) || (scales && !is_unused(slot, 1))) return {};
  if (layer.op == "MatMul" && result.rank() != 2) return {};

  const Attributes& attrs = layer.attrs;
  const Axes axes = attrs.contains("axis") ? axis_range(std::get<int64_t>(attrs.at("axis")), result.rank()) : Axes{1};
  inputs.resize(std::max(inputs.size(), slot + 1));
  inputs[slot] = parameter_along(operand, result, axes);
  return inputs[slot] ? n.as(layer.op == "MatMul" ? "Gemm" : layer.op, inputs, attrs) : Tensor();
}

Tensor scale_or_bias(const CoreNode& n) {
  const Tensor fused = into_layer(n, n.input(0), n.input(1));
  return fused ? fused : into_layer(n, n.input(1), n.input(0));
}

Tensor batch_normalization(const CoreNode& n) {
  const std::optional<BatchNormalization> norm = match_batch_normalization(n.node(), 1);
  if (!norm) return {};
  Attributes attrs{{"epsilon", norm->epsilon}};
  const ir::Node* running = variable_behind(norm->inputs[3]);
  if (const std::optional<double> momentum = running ? recorded_momentum(*running) : std::nullopt)
    attrs["momentum"] = *momentum;
  return n.as("BatchNormalization", norm->inputs, attrs);
}

Tensor rms_normalization(const CoreNode& n) {
  const std::optional<Deviation> deviation =
      n.opset() >= 23 ? deviation_under(factorize(n.node().output())) : std::nullopt;
  const ir::Node* average = deviation ? deviation->variance->produced_by(mean_op) : nullptr;
  const Tensor x = average ? root_of_square(average->input(0)) : Tensor();
  if (!x || x->type().dims() != n.type().dims()) return {};
  const auto& [axes, keep] = average->params.as<Reduce>();
  const Product product = factorize(n.node().output(), x);
  if (!keep || axes.empty() || axes != axis_range(axes[0], x.rank())) return {};
  if (product.factors != Tensors{x} || !deviation_under(product)) return {};
  return n.as("RMSNormalization", {x, full(n.graph(), dims_of(x, axes), 1, n.dtype())},
              {{"axis", axes[0]}, {"epsilon", deviation->epsilon}});
}

/// The factor, if `y` is a multiple of `x`.
std::optional<double> slope_of(Tensor y, Tensor x) {
  const Product product = factorize(y, x);
  const bool is_multiple = product.factors == Tensors{x} && product.divisors.empty() && y.rank() == x.rank();
  return is_multiple ? std::optional(product.coefficient) : std::nullopt;
}

/// The tensor that is compared with zero to choose between `if_negative` and itself, or null.
Tensor rectified(const ir::Node& choice, Tensor& if_negative) {
  const ir::Node* test = choice.input(0)->produced_by(less_op);
  for (int side = 0; test && side < 2; ++side) {
    if (number_in(test->input(side)) != 0 || test->input(1 - side) != choice.input(1 + side)) continue;
    if_negative = choice.input(2 - side);
    return choice.input(1 + side);
  }
  return {};
}

/// Whether `y` equals `x` wherever that is negative.
bool follows_below_zero(Tensor y, Tensor x) {
  const ir::Node& node = y->producer();
  if (node.is(minimum_op)) return node.input(0) == x && number_in(node.input(1)) == 0;
  const ir::Node* test = node.is(where_op) && node.input(2) == x ? node.input(0)->produced_by(less_op) : nullptr;
  return test && number_in(test->input(0)) == 0 && test->input(1) == x;
}

Tensor rectifier(const CoreNode& n) {
  Tensor negative;
  const Tensor x = rectified(n.node(), negative);
  if (!x || x.rank() != n.type().rank()) return {};
  if (const std::optional<double> slope = slope_of(negative, x)) return n.as("LeakyRelu", {x}, {{"alpha", *slope}});
  const Product product = factorize(negative);
  const ir::Node* curve = product.factors.size() == 1 ? product.factors[0]->produced_by(expm1_op) : nullptr;
  if (!curve || !product.divisors.empty() || !follows_below_zero(curve->input(0), x)) return {};
  return n.as("Elu", {x}, {{"alpha", product.coefficient}});
}

Tensor leaky_maximum(const CoreNode& n) {
  for (int side = 0; side < 2; ++side) {
    const std::optional<double> slope = slope_of(n.input(side), n.input(1 - side));
    if (slope > 0 && slope < 1) return n.as("LeakyRelu", {n.input(1 - side)}, {{"alpha", *slope}});
  }
  return {};
}

Tensor hard_sigmoid(const CoreNode& n) {
  const ir::Node* line = n.input(0)->produced_by(add_op);
  if (!line || number_in(n.input(1)) != 0 || number_in(n.input(2)) != 1 || !number_in(line->input(1))) return {};
  const Product product = factorize(line->input(0));
  if (product.factors.size() != 1 || !product.divisors.empty() || product.factors[0].rank() != n.type().rank())
    return {};
  return n.as("HardSigmoid", product.factors, {{"alpha", product.coefficient}, {"beta", *number_in(line->input(1))}});
}

/// Attributes are float32, which would round the constants of a float64 model.
constexpr Dtypes kUpToSingle{DType::float16, DType::float32};

constexpr Raising kFusionRaisings[] = {
    {&add_op, batch_normalization, kUpToSingle},
    {&multiply_op, batch_normalization, kUpToSingle},
    {&divide_op, batch_normalization, kUpToSingle},
    {&multiply_op, rms_normalization, kUpToSingle},
    {&divide_op, rms_normalization, kUpToSingle},
    {&add_op, scale_or_bias},
    {&multiply_op, scale_or_bias},
    {&where_op, rectifier, kUpToSingle},
    {&maximum_op, leaky_maximum, kUpToSingle},
    {&clip_op, hard_sigmoid, kUpToSingle},
};

}  // namespace

Raisings fusions() { return kFusionRaisings; }

}  // namespace regraft::onnx
