#include "autodiff/masked_rows.h"

#include <algorithm>
#include <limits>

#include "ops/all.h"

namespace regraft {
namespace {

using namespace ops;

/// Whether `x` is a constant, or repeats one, in which a whole row is `value`.
bool has_row_of(Tensor x, double value) {
  while (!x->known() && (x->produced_by(broadcast_to_op) || x->producer().def->kind == OpKind::view))
    x = x->producer().input(0);
  if (!x->known() || x->known().size() == 0) return false;
  const std::vector<double> elements = x->known().to_doubles();
  const int64_t length = x.rank() == 0 ? 1 : x->known().shape().back();
  for (auto row = elements.begin(); row != elements.end(); row += length) {
    if (std::count(row, row + length, value) == length) return true;
  }
  return false;
}

/// Whether a whole row of scores may be -inf: by a constant mask that has one, or by any mask that is fed.
bool may_hide_a_row(Tensor scores, const TensorSet& fed) {
  constexpr double kHidden = -std::numeric_limits<double>::infinity();
  TensorSet seen;
  for (Tensors pending{scores}; !pending.empty();) {
    const Tensor x = pending.back();
    const ir::Node& node = x->producer();
    pending.pop_back();
    if (node.role == ir::Role::input || has_row_of(x, kHidden)) return true;
    if (node.is(matmul_op) || node.is(conv_op) || x->known()) continue;
    for (size_t i = 0; i < node.inputs().size(); ++i) {
      const Tensor input = node.input(i);
      if (node.is(where_op) && i > 0 && has_row_of(input, kHidden)) {
        if (fed.contains(node.input(0)) || has_row_of(node.input(0), i == 1 ? 1 : 0)) return true;
      } else if (is_float(input.dtype()) && seen.insert(input).second) {
        pending.push_back(input);
      }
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
    if (any(mask_of(node->inputs(), behind)) || (node->is(softmax_op) && may_hide_a_row(node->input(0), fed)))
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
