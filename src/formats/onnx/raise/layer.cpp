// Matrix products, and the composite activations and normalisations.
#include <numbers>

#include "formats/onnx/raise/table.h"
#include "ops/activation.h"
#include "ops/matmul.h"
#include "ops/shape.h"

namespace regraft::onnx {
namespace {

using namespace ops;

Tensor raise_matmul(const CoreNode& n) {
  const auto [transpose_a, transpose_b] = n.params<Matmul>();
  // The early Gemm must have a bias.
  if ((transpose_a || transpose_b) && n.type().rank() == 2 && is_float(n.dtype()) && n.opset() >= 11) {
    return n.as("Gemm", n.inputs(), {{"transA", transpose_a}, {"transB", transpose_b}});
  }
  const auto operand = [&](int i, bool transposed) { return transposed ? swapaxes(n.input(i), -1, -2) : n.input(i); };
  return n.as("MatMul", {operand(0, transpose_a), operand(1, transpose_b)});
}

/// Before opset 13 these work across all axes from `axis` on.
Tensor along_axis(const CoreNode& n, std::string_view op) {
  const int64_t axis = n.params<OnAxis>().axis;
  const int64_t last = n.type().rank() - 1;
  if (n.opset() >= 13 || axis == last) return n.as(op, n.inputs(), {{"axis", axis}});
  const Tensor x = swapaxes(n.input(0), axis, last);
  return swapaxes(standard(op, {x}, x->type(), {{"axis", last}}), axis, last);
}

Tensor raise_softplus(const CoreNode& n) {
  return n.dtype() == DType::float64 ? Tensor() : n.as("Softplus", n.inputs());
}

Tensor raise_gelu(const CoreNode& n) {
  const bool approximate = n.params<Gelu>().approximate;
  const Tensor x = n.input(0);
  if (n.dtype() == DType::float64) return {};
  if (n.opset() >= 20) return n.as("Gelu", {x}, {{"approximate", std::string(approximate ? "tanh" : "none")}});
  // These are the spellings that runtimes fuse.
  constexpr double kSlope = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  const Tensor odd = approximate ? tanh(x * kSlope * (x * 0.044715 * x + 1)) : erf(x / std::numbers::sqrt2);
  return x * 0.5 * (odd + 1);
}

/// The norms get a scale of ones and a bias of zeros, which `fusions` replaces by those that follow.
Tensor raise_standardize(const CoreNode& n) {
  const auto& [axes, epsilon] = n.params<Standardize>();
  const Tensor x = n.input(0);
  if (n.dtype() == DType::float64 || axes.empty() || axes != axis_range(axes[0], x.rank())) return {};
  const auto filled = [&](const Axes& along, int value) {
    return full(n.graph(), dims_of(x, along), value, n.dtype());
  };
  if (axes[0] == 2 && (x.rank() > 3 || !x->type().dim(2).is_static())) {
    return n.as("InstanceNormalization", {x, filled({1}, 1), filled({1}, 0)}, {{"epsilon", epsilon}});
  }
  if (n.opset() >= 17)
    return n.as("LayerNormalization", {x, filled(axes, 1)}, {{"axis", axes[0]}, {"epsilon", epsilon}});
  if (n.dtype() != DType::float32) return cast(standardize(cast(x, DType::float32), axes, epsilon), n.dtype());
  // This is the spelling that runtimes fuse.
  const Tensor centred = x - mean(x, axes, keep_dims);
  const Tensor squares = n.as("Pow", {centred, to_tensor(n.graph(), 2, n.dtype())});
  return centred / sqrt(mean(squares, axes, keep_dims) + epsilon);
}

constexpr Raising kLayerRaisings[] = {
    {&matmul_op, raise_matmul, kWide},
    {&softmax_op, [](const CoreNode& n) { return along_axis(n, "Softmax"); }},
    {&log_softmax_op, [](const CoreNode& n) { return along_axis(n, "LogSoftmax"); }},
    {&softplus_op, raise_softplus},
    {&gelu_op, raise_gelu},
    {&standardize_op, raise_standardize},
};

}  // namespace

Raisings layer_raisings() { return kLayerRaisings; }

}  // namespace regraft::onnx
