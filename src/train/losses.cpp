#include "core/control_flow.h"
#include "core/cross_entropy.h"
#include "core/shape.h"
#include "regraft/train.h"

namespace regraft::losses {
namespace {

using namespace ops;

Tensor reduce(Tensor losses, Reduction reduction) {
  if (reduction == Reduction::none) return losses;
  return reduction == Reduction::sum ? sum(losses) : mean(losses);
}

void check_same_shape(Tensor labels, Tensor predictions) {
  if (compatible(labels->type(), predictions->type())) return;
  fail("the labels must have the shape of the predictions, {}, but have {}", *predictions.shape(), *labels.shape());
}

/// The labels in the dtype of the predictions. [n] against [n, 1] would broadcast to [n, n] and train to the mean, so
/// the shapes are compared now, and again once the sizes are known.
Tensor matching(const Operand& labels, Tensor predictions) {
  const Tensor given = to_tensor(graph_of(predictions), labels, predictions.dtype());
  check_same_shape(given, predictions);
  return defer(graph_of(given), "labels", {given, stop_gradient(predictions)}, given->type(),
               [](ir::Graph&, const Tensors& in) {
                 check_same_shape(in[0], in[1]);
                 return in[0];
               });
}

Tensor error_of(const Operand& labels, Tensor predictions) {
  predictions = to_float(predictions);
  return predictions - matching(labels, predictions);
}

Tensor smoothed_cross_entropy(Tensor logits, Tensor labels, const CrossEntropyOptions& options) {
  const Tensor exact = cross_entropy(logits, labels, options.axis);
  const double share = options.label_smoothing;
  if (share == 0) return exact;
  return (1 - share) * exact + share * (logsumexp(logits, {options.axis}) - mean(logits, {options.axis}));
}

/// An index would count from the end, but -1 and -100 are far more likely to be padding.
Tensor not_negative(Tensor labels) {
  return require(labels, all(labels >= 0), "a label is negative; if it marks padding, pass it as ignore_index");
}

}  // namespace

Tensor mean_squared_error(const Operand& labels, Tensor predictions, Reduction reduction) {
  return reduce(square(error_of(labels, predictions)), reduction);
}

Tensor mean_absolute_error(const Operand& labels, Tensor predictions, Reduction reduction) {
  return reduce(abs(error_of(labels, predictions)), reduction);
}

Tensor huber(const Operand& labels, Tensor predictions, double delta, Reduction reduction) {
  if (!(delta > 0)) fail("delta must be above 0, got {}", delta);
  const Tensor error = error_of(labels, predictions);
  const Tensor slope = clip(error, -delta, delta);
  return reduce(slope * (error - 0.5 * slope), reduction);
}

Tensor sigmoid_cross_entropy(const Operand& labels, Tensor logits, Reduction reduction) {
  logits = to_float(logits);
  return reduce(softplus(logits) - matching(labels, logits) * logits, reduction);
}

Tensor softmax_cross_entropy(const Operand& labels, Tensor logits, const CrossEntropyOptions& options) {
  if (!(options.label_smoothing >= 0 && options.label_smoothing <= 1))
    fail("label_smoothing must be from 0 to 1, got {}", options.label_smoothing);
  logits = to_float(logits);
  ir::Graph& graph = graph_of(logits);
  if (is_float(labels.literal() ? labels.literal().dtype() : labels.tensor().dtype())) {
    if (options.ignore_index) fail(Error::Kind::dtype, "ignore_index needs integer labels, but these are floats");
    return reduce(smoothed_cross_entropy(logits, to_tensor(graph, labels, logits.dtype()), options), options.reduction);
  }
  const Tensor classes = to_indices(graph, labels);
  if (!options.ignore_index)
    return reduce(smoothed_cross_entropy(logits, not_negative(classes), options), options.reduction);

  const Tensor counts = not_equal(classes, *options.ignore_index);
  const Tensor losses =
      where(counts, smoothed_cross_entropy(logits, not_negative(where(counts, classes, 0)), options), 0);
  if (options.reduction != Reduction::mean) return reduce(losses, options.reduction);
  // A batch of nothing but padding teaches nothing, and should not end the training with 0 / 0.
  return sum(losses) / cast(maximum(sum(counts), 1), losses.dtype());
}

}  // namespace regraft::losses
