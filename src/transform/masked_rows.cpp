#include "transform/masked_rows.h"

#include <algorithm>
#include <cmath>

#include "core/core.h"

namespace regraft {
namespace {

using namespace ops;

bool holds_infinity(Tensor x) {
  while (x->produced_by(broadcast_to_op)) x = x->producer().input(0);
  return x->known() && std::ranges::any_of(x->known().to_doubles(), [](double value) { return std::isinf(value); });
}

/// Whether the feeds decide which scores are -inf: by choosing that constant, or as a float mask of their own.
bool has_fed_mask(Tensor scores, const TensorSet& fed) {
  TensorSet seen;
  for (Tensors pending{scores}; !pending.empty();) {
    const ir::Node& node = pending.back()->producer();
    pending.pop_back();
    if (node.role == ir::Role::input) return true;
    if (node.is(matmul_op) || node.is(conv_op)) continue;
    if (node.is(where_op) && fed.contains(node.input(0)) && std::ranges::any_of(node.inputs(), holds_infinity))
      return true;
    for (const Tensor input : node.inputs()) {
      if (is_float(input.dtype()) && fed.contains(input) && seen.insert(input).second) pending.push_back(input);
    }
  }
  return false;
}

}  // namespace

TensorSet behind_masked_rows(const ir::Nodes& nodes) {
  TensorSet fed;
  TensorSet behind;
  if (std::ranges::none_of(nodes, [](const ir::Node* node) { return node->is(softmax_op); })) return behind;
  const auto is_softmax = [](Tensor x) { return x->produced_by(softmax_op) != nullptr; };
  for (const ir::Node* node : nodes) {
    if (node->role != ir::Role::input && !any(mask_of(node->inputs(), fed))) continue;
    const Tensors outputs = node->outputs();
    fed.insert(outputs.begin(), outputs.end());
    if (node->is(where_op) && std::ranges::any_of(node->inputs(), is_softmax)) continue;
    if (any(mask_of(node->inputs(), behind)) || (node->is(softmax_op) && has_fed_mask(node->input(0), fed)))
      behind.insert(outputs.begin(), outputs.end());
  }
  return behind;
}

Tensor guarded_operand(const ir::Node& product, size_t operand, Tensor gradient) {
  const Matmul how = product.params.as<Matmul>();
  const Tensor x = product.input(operand);
  Tensor arriving = sum(abs(gradient), {operand == 0 ? -1 : -2}, keep_dims);
  if (operand == 0 ? how.transpose_a : how.transpose_b) arriving = swapaxes(arriving, -1, -2);
  const int rank = arriving.rank();
  arriving = sum_to(arriving, {dims_between(x, 0, x.rank() - 2), dims_between(arriving, rank - 2, rank)});
  // Finite elements stay, since a second derivative needs them.
  return where(equal(arriving, 0) & isnan(x), 0, x);
}

}  // namespace regraft
