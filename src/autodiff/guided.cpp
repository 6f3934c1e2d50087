// Guided backpropagation. The way from x to y is built again with a gate behind each ReLU and ReLU6, loops and branches
// included, and differentiated as any other.
#include "autodiff/guided.h"

#include <algorithm>
#include <cmath>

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

/// NaN unless the tensor is a constant with one element.
double sole_number(Tensor x) { return x->known() && x->known().size() == 1 ? x->known().to_doubles()[0] : NAN; }

/// The node that computes the value of `x`, whichever gives its derivative.
const ir::Node& source_of(Tensor x) { return (has_surrogate(x->producer()) ? x->producer().input(0) : x)->producer(); }

/// What `y` holds between 0 and 6, if it comes from a ReLU6.
Tensor relu6_input(Tensor y) {
  using namespace ops;
  const ir::Node& node = source_of(y);
  if (node.is(clip_op))
    return sole_number(node.input(1)) == 0 && sole_number(node.input(2)) == 6 ? node.input(0) : Tensor();
  const auto bounded_by = [](const ir::Node& step, const OpDef& op, double bound) {
    for (int side = 0; side < 2 && step.is(op); ++side) {
      if (sole_number(step.input(side)) == bound) return step.input(1 - side);
    }
    return Tensor();
  };
  if (const Tensor inner = bounded_by(node, maximum_op, 0)) return bounded_by(source_of(inner), minimum_op, 6);
  if (const Tensor inner = bounded_by(node, minimum_op, 6)) return bounded_by(source_of(inner), maximum_op, 0);
  return {};
}

/// A constant may have been through float16 or a quantiser.
bool is_about(double number, double expected) { return std::abs(number / expected - 1) < 1e-3; }

/// Whether ops with no other data scale `x` down to a sixth. A quantiser's two scales cancel on the way.
bool shrinks_to_a_sixth(Tensor x, double factor = 1) {
  using namespace ops;
  if (is_about(factor, 1.0 / 6)) return true;
  return std::ranges::any_of(x->users(), [&](const ir::Node* user) {
    const auto is_data = [](Tensor operand) { return !operand->known(); };
    if (has_surrogate(*user)) return user->input(0) == x && shrinks_to_a_sixth(user->output(), factor);
    if (std::ranges::count_if(user->inputs(), is_data) != 1) return false;
    if (is_among(*user, {&multiply_op, &divide_op})) {
      const double by = sole_number(user->input(user->input(0) == x));
      return shrinks_to_a_sixth(user->output(), user->is(divide_op) ? factor / by : factor * by);
    }
    return is_among(*user,
                    {&identity_op, &cast_op, &add_op, &subtract_op, &round_op, &clip_op, &minimum_op, &maximum_op}) &&
           shrinks_to_a_sixth(user->output(), factor);
  });
}

/// Whether a ReLU6 of `x` is part of relu6(x + 3) / 6, which other files have as one op. A converter may have folded
/// either number into a layer.
bool enters_hard_sigmoid(Tensor x) {
  const ir::Node* sum = x->produced_by(ops::add_op);
  const auto is_three = [](Tensor term) { return is_about(sole_number(term), 3); };
  return (sum && std::ranges::any_of(sum->inputs(), is_three)) || shrinks_to_a_sixth(x);
}

class Gating final : public Lowering {
 public:
  using Lowering::Lowering;

 private:
  Tensors build(const ir::Node& node, const Tensors& inputs) override {
    Tensors outputs = Lowering::build(node, inputs);
    if (outputs.size() != 1) return outputs;
    const Tensor x = relu6_input(node.output());
    if (node.is(ops::relu_op) || (x && !enters_hard_sigmoid(x))) {
      outputs[0] = emit_for_derivative(gate_op, {x ? ops::where(outputs[0] <= 0, 0, outputs[0]) : outputs[0]});
    } else if (const Tensor scaled = ops::rectified_by(node); scaled && has_free_sign(scaled)) {
      // Quantisers drop either, and leave its work to a range that starts at zero.
      const ir::Node& scaling = scaled->producer();
      if (!scaling.is(ops::divide_op) || !enters_hard_sigmoid(scaling.input(0)))
        outputs[0] = emit_for_derivative(gate_op, {ops::where(lowered(scaled) > 0, outputs[0], inputs[1])});
    }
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
