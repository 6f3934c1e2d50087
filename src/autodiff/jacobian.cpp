// One pass of either mode is built for a seed of which nothing is known. A loop then repeats the part of it that
// depends on the seed, for each unit vector. So the forward pass and its tapes stay outside, and are computed once.
#include "autodiff/jacobian.h"

#include "autodiff/forward.h"
#include "ir/order.h"
#include "ops/control_flow.h"
#include "ops/list.h"
#include "ops/lowering.h"
#include "ops/shape.h"

namespace regraft {
namespace {

using namespace ops;

/// Unlike zeros, it is not folded into what reads it.
Tensor unknown_like(Tensor x) {
  return emit_typed(graph_of(x), {.def = &identity_op}, {zeros_like(x)}, {Facts{x->type()}}).output();
}

/// A list with an entry for each element of `seed`: what `response` is when that element is 1 and the others are 0.
Tensor responses_to_units(Tensor seed, Tensor response) {
  ir::TensorMap outside;
  TensorSet seeded{seed};
  ir::Nodes repeated;
  for (ir::Node* node : ir::ancestors_of({response})) {
    const bool is_repeated = any(mask_of(node->inputs(), seeded));
    if (is_repeated) repeated.push_back(node);
    for (const Tensor output : node->outputs()) {
      if (is_repeated) seeded.insert(output);
      outside[output] = output;
    }
  }
  const Tensor count = prod(shape_of(seed));
  const Tensor places = reshape(iota(count), shape_of(seed));
  const auto add_row = [&](Tensor row, const Tensors& rows) -> Tensors {
    ir::TensorMap mapping = outside;
    mapping[seed] = cast(equal(places, row), seed.dtype());
    replay_nodes(graph_of(seed), repeated, mapping);
    return {list_set(rows[0], row, mapping.at(response))};
  };
  return repeat(count, {list_new(count, response.dtype())}, add_row)[0];
}

}  // namespace

Tensor build_jacobian(Tensor y, Tensor x, JacobianMode mode) {
  const bool is_reverse = mode == JacobianMode::reverse;
  const Tensor from = is_reverse ? y : x;
  const Tensor to = is_reverse ? x : y;
  const Tensor seed = unknown_like(from);
  Cotangents derivatives;
  derivatives.add(from, seed);
  (is_reverse ? backpropagate : push_forward)(derivatives, {y}, {x});

  Tensor matrix = list_stack(responses_to_units(seed, derivatives.get_or_zeros(to)), shape_of(to));
  if (!is_reverse) matrix = moveaxis(matrix, 0, -1);
  return to_tensor(graph_of(x), reshape(matrix, {shape_of(y), shape_of(x)}), x.dtype());
}

}  // namespace regraft
