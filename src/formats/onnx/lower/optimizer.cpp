// The optimizers of ai.onnx.preview.training. Their formulas differ a little from PyTorch's, which rg.optim follows.
#include "formats/onnx/lower/table.h"
#include "nn/all.h"

namespace regraft::onnx {
namespace {

using namespace ops;

/// What an optimizer has for one of its tensors.
struct Optimized {
  /// float64 scalars.
  Tensor rate;
  Tensor updates;
  Tensor x;
  /// With the regularisation added.
  Tensor gradient;
  Tensors state;

  Tensor narrowed(Tensor scalar) const { return as(scalar, x.dtype()); }
};

/// The inputs are the rate, the count of updates, all the xs, all the gradients, and then each kind of state in turn.
/// `update` gives one new x and its state, and the outputs are grouped likewise.
Tensors optimize(const OnnxNode& n, size_t states, const std::function<Tensors(const Optimized&)>& update) {
  const Tensors lists = n.inputs_from(2);
  const size_t count = lists.size() / (2 + states);
  if (lists.size() % (2 + states) != 0)
    fail("expected {} inputs for each tensor, but got {}", 2 + states, lists.size());
  Optimized each{as(to_scalar(n.input(0)), DType::float64), as(to_scalar(n.input(1)), DType::float64)};
  Tensors outputs(count * (1 + states));
  for (size_t i = 0; i < count; ++i) {
    each.x = lists[i];
    each.gradient = n.attr("norm_coefficient", 0.0f) * each.x + lists[count + i];
    each.state.clear();
    for (size_t kind = 0; kind < states; ++kind) each.state.push_back(lists[(2 + kind) * count + i]);
    const Tensors updated = update(each);
    for (size_t kind = 0; kind <= states; ++kind) outputs[kind * count + i] = updated[kind];
  }
  return outputs;
}

Tensors momentum(const OnnxNode& n) {
  const bool nesterov = n.choice<bool>("mode", {{"standard", false}, {"nesterov", true}});
  const auto alpha = n.attr<double>("alpha");
  return optimize(n, 1, [&](const Optimized& o) -> Tensors {
    const Tensor beta = to_tensor(n.graph(), n.attr<double>("beta"), DType::float64);
    const Tensor velocity = alpha * o.state[0] + o.narrowed(where(o.updates > 0, beta, 1)) * o.gradient;
    return {o.x - o.narrowed(o.rate) * (nesterov ? o.gradient + alpha * velocity : velocity), velocity};
  });
}

Tensors adagrad(const OnnxNode& n) {
  return optimize(n, 1, [&](const Optimized& o) -> Tensors {
    const Tensor rate = o.narrowed(o.rate / (1 + o.updates * n.attr("decay_factor", 0.0f)));
    const Tensor total = o.state[0] + square(o.gradient);
    return {o.x - rate * o.gradient / (sqrt(total) + n.attr("epsilon", 1e-6f)), total};
  });
}

Tensors adam(const OnnxNode& n) {
  const double alpha = n.attr("alpha", 0.9f);
  const double beta = n.attr("beta", 0.999f);
  return optimize(n, 2, [&](const Optimized& o) -> Tensors {
    const Tensor first = alpha * o.state[0] + (1 - alpha) * o.gradient;
    const Tensor second = beta * o.state[1] + (1 - beta) * square(o.gradient);
    const Tensor correction = where(o.updates > 0, sqrt(1 - power(beta, o.updates)) / (1 - power(alpha, o.updates)), 1);
    const Tensor moved = o.x - o.narrowed(o.rate * correction) * (first / (sqrt(second) + n.attr("epsilon", 1e-6f)));
    return {(1 - n.attr("norm_coefficient_post", 0.0f)) * moved, first, second};
  });
}

constexpr Lowering kOptimizers[] = {
    {"ai.onnx.preview.training.Momentum", 1, momentum},
    {"ai.onnx.preview.training.Adagrad", 1, adagrad},
    {"ai.onnx.preview.training.Adam", 1, adam},
};

}  // namespace

Lowerings optimizer_lowerings() { return kOptimizers; }

}  // namespace regraft::onnx
