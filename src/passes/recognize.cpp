#include "passes/recognize.h"

#include "autodiff/reverse.h"
#include "ops/activation.h"
#include "ops/cases.h"
#include "ops/elementwise.h"
#include "ops/reduction.h"
#include "ops/shape.h"
#include "passes/activations.h"
#include "passes/attention.h"
#include "passes/logits.h"
#include "passes/patterns.h"

namespace regraft {
namespace {

using namespace ops;

Tensor find_gelu(const ir::Node& node) {
  const auto [x, approximate] = match_gelu(node);
  return x ? gelu(x, approximate) : x;
}

/// What `average` is the mean of, if that is taken over the same axes as `like`. Else null.
Tensor averaged_in(Tensor average, const ir::Node& like) {
  const ir::Node* mean = average ? average->produced_by(mean_op) : nullptr;
  return mean && mean->params == like.params ? mean->input(0) : Tensor();
}

/// Whether `variance` is mean(d²) for d = x - mean, or mean(d²) - mean(d)² for that d or for x itself.
bool is_variance(Tensor variance, const ir::Node& mean) {
  const ir::Node* floor = variance->produced_by(maximum_op);
  if (floor && number_in(floor->input(1)) == 0) variance = floor->input(0);
  const ir::Node* corrected = variance->produced_by(subtract_op);
  const Tensor squares = averaged_in(corrected ? corrected->input(0) : variance, mean);
  const Tensor d = squares ? root_of_square(squares) : Tensor();
  if (!d || (corrected && averaged_in(root_of_square(corrected->input(1)), mean) != d)) return false;
  const ir::Node* difference = d->produced_by(subtract_op);
  return (corrected && d == mean.input(0)) ||
         (difference && difference->inputs() == Tensors{mean.input(0), mean.output()});
}

/// A normalisation by the mean and the variance of the tensor itself.
Tensor find_standardize(const ir::Node& node) {
  const std::optional<Normalization> norm = match_normalization(node);
  const ir::Node* mean = norm ? norm->mean->produced_by(mean_op) : nullptr;
  if (!mean || mean->input(0) != norm->x || !is_variance(norm->variance, *mean)) return {};
  const auto& [axes, keep] = mean->params.as<Reduce>();
  if (!keep) return {};
  Tensor y = standardize(norm->x, axes, norm->epsilon);
  if (y.rank() != node.output().rank()) return {};
  if (norm->scale) y = y * norm->scale;
  return norm->offset ? y + norm->offset : y;
}

/// Keras 2 normalises a layer as a batch of one, in which each row is a channel.
Tensor find_layer_in_batch(const ir::Node& node) {
  const ir::Node* norm = node.is(reshape_op) ? node.input(0)->produced_by(standardize_op) : nullptr;
  const ir::Node* rows = norm ? norm->input(0)->produced_by(reshape_op) : nullptr;
  if (!rows || rows->input(0).shape() != node.output().shape()) return {};
  const auto& [axes, epsilon] = norm->params.as<Standardize>();
  const Type& batch = norm->input(0)->type();
  if (axes != Axes{0, 2, 3} || batch.rank() != 4 || batch.dim(0) != 1) return {};
  const Tensor x = rows->input(0);
  Dim row = 1;
  for (int axis = x.rank() - 1; axis >= 0; --axis) {
    row = row * x->type().dim(axis);
    if (row == batch.dim(2) * batch.dim(3)) return standardize(x, axis_range(axis, x.rank()), epsilon);
  }
  return {};
}

const ir::Node* operand_from(const ir::Node* reader, size_t input, const OpDef& op) {
  return reader ? skip_identities(reader->input(input))->produced_by(op) : nullptr;
}

/// The `x`, if the reader's first input is `x - max(x)` along the axis. Else null.
Tensor unshifted_operand(const ir::Node& reader, int64_t axis) {
  const ir::Node* shifted = operand_from(&reader, 0, subtract_op);
  const ir::Node* stopped = operand_from(shifted, 1, stop_gradient_op);
  const ir::Node* largest = stopped ? operand_from(stopped, 0, max_op) : operand_from(shifted, 1, max_op);
  if (!largest || largest->params.as<Reduce>() != Reduce{{axis}, true}) return {};
  return skip_identities(largest->input(0)) == skip_identities(shifted->input(0)) ? shifted->input(0) : Tensor();
}

/// `softmax(x - max(x))`, or that as a quotient of exponentials.
Tensor find_softmax(const ir::Node& node) {
  const ir::Node* powers = node.is(divide_op) ? operand_from(&node, 0, exp_op) : nullptr;
  const ir::Node* total = powers ? operand_from(&node, 1, sum_op) : nullptr;
  const bool is_quotient = total && operand_from(total, 0, exp_op) == powers && total->params.as<Reduce>().keep &&
                           total->params.as<Reduce>().axes.size() == 1;
  if (!is_quotient && !node.is(softmax_op)) return {};
  const int64_t axis = is_quotient ? total->params.as<Reduce>().axes[0] : node.params.as<OnAxis>().axis;
  const Tensor x = unshifted_operand(is_quotient ? *powers : node, axis);
  const CursorScope beside(node);
  return x ? softmax(x, axis) : x;
}

}  // namespace

void recognize_layers(ir::Graph& region, const Tensors& roots, bool is_differentiated) {
  Readers readers(region, roots);
  const size_t first_new = region.id_limit();
  for (ir::Node* node : readers.nodes()) {
    if (const Tensor whole = find_softmax(*node)) replace_in_place(*node, {whole});
  }
  if (region.id_limit() > first_new) readers = Readers(region, roots);
  AttentionFinder attentions(readers, is_differentiated);
  for (ir::Node* node : readers.nodes()) {
    for (const ir::Region& inner : node->regions)
      recognize_layers(*inner.graph, inner.graph->results(), is_differentiated);
    if (node->is(softmax_op)) attentions.try_at(*node);
    move_rows_before_logits(*node, readers);
  }
}

Tensors recognize_composite(const ir::Node& node) {
  if (node.output_count() != 1 || !is_float(node.output().dtype()) || !has_ranks(node)) return {};
  for (const auto find : {find_gelu, find_standardize, find_layer_in_batch}) {
    if (const Tensor found = find(node)) return {found};
  }
  return {};
}

}  // namespace regraft
