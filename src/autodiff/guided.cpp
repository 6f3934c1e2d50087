// Guided backpropagation. The way from x to y is built again with a gate behind each ReLU, loops and branches included,
// and differentiated as any other.
#include "autodiff/guided.h"

#include <algorithm>

#include "autodiff/reverse.h"
#include "nn/qdq.h"
#include "ops/all.h"
#include "ops/families.h"
#include "ops/lowering.h"
#include "ops/surrogate.h"

namespace regraft {
namespace {

constexpr OpDef gate_op{
    .name = "gate",
    .infer = [](const InferArgs& op) -> Types { return {op.input(0)}; },
    .vjp = [](const VjpArgs& op) -> Tensors { return {ops::relu(op.grad())}; },
};

/// Whether a layer's sums reach `x` with nothing on the way that bounds them below. A range from zero says nothing
/// about pixels, or about what has been through an activation.
bool has_free_sign(Tensor x) {
  using namespace ops;
  TensorSet seen{x};
  for (Tensors pending{x}; !pending.empty();) {
    const ir::Node& node = pending.back()->producer();
    pending.pop_back();
    if (is_among(node, {&matmul_op, &conv_op, &conv_input_grad_op, &standardize_op})) return true;
    Tensors sources;
    if (has_surrogate(node)) {
      sources = {node.input(1)};
    } else if (node.is(clip_op)) {
      // Only the range of another quantiser may leave the sign free.
      const ir::Node* shift = node.input(0)->produced_by(add_op);
      if (!rectified_by(node) && without_rounding((shift ? shift->input(0) : node.input(0))->producer()))
        sources = {node.input(0)};
    } else if (node.def->kind == OpKind::view ||
               is_among(node, {&identity_op, &cast_op, &add_op, &subtract_op, &divide_op, &transpose_op, &slice_op,
                               &pad_op, &concatenate_op, &max_pool_op, &avg_pool_op, &mean_op, &sum_op}) ||
               (node.is(multiply_op) && node.input(0) != node.input(1))) {
      sources = node.inputs();
    }
    std::ranges::copy_if(sources, std::back_inserter(pending),
                         [&](Tensor source) { return is_float(source.dtype()) && seen.insert(source).second; });
  }
  return false;
}

class Gating final : public Lowering {
 public:
  using Lowering::Lowering;

 private:
  Tensors build(const ir::Node& node, const Tensors& inputs) override {
    Tensors outputs = Lowering::build(node, inputs);
    if (node.is(ops::relu_op)) outputs[0] = emit_for_derivative(gate_op, outputs);
    // Quantisers drop a ReLU, and leave its work to a range that starts at zero.
    if (const Tensor sums = node.is(ops::clip_op) ? ops::rectified_by(outputs[0]->producer()) : Tensor();
        sums && has_free_sign(sums))
      outputs[0] = emit_for_derivative(gate_op, {ops::where(sums > 0, outputs[0], inputs[1])});
    return outputs;
  }
};

/// So that a derivative of the result is a true one.
void remove_gates(const ir::Nodes& nodes) {
  for (ir::Node* node : nodes) {
    if (node->is(gate_op)) replace_in_place(*node, {node->input(0)});
    for (const ir::Region& region : node->regions) remove_gates(region.graph->nodes());
  }
}

}  // namespace

Tensor build_guided_gradient(Tensor y, Tensor x) {
  const Path path = find_path({y}, {x});
  const size_t first_new = x->graph().id_limit();
  ir::TensorMap gated;
  Gating gating(graph_of(x));
  for (ir::Node* node : path.nodes) {
    if (any(mask_of(node->inputs(), path.active))) {
      gating.lower_nodes({node}, gated);
      continue;
    }
    for (const Tensor output : node->outputs()) gated[output] = output;
  }
  Cotangents cotangents;
  cotangents.add(gated.at(y), ops::ones_like(y));
  backpropagate(cotangents, {gated.at(y)}, {x});
  remove_gates(x->graph().nodes(first_new));
  return cotangents.get_or_zeros(x);
}

}  // namespace regraft
