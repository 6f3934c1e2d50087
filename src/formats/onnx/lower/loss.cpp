#include "formats/onnx/lower/table.h"
#include "nn/all.h"
#include "nn/cross_entropy.h"

namespace regraft::onnx {
namespace {

using namespace ops;

enum class Summary : uint8_t { mean, sum, none };

/// The scores are input 0, the labels input 1, and the weights of the classes input 2.
Tensor classification_loss(const OnnxNode& n, Tensor (*surprise)(Tensor scores, Tensor labels)) {
  Tensor labels = as(n.input(1), DType::int64);
  const std::optional<int64_t> ignored = n.optional_integer("ignore_index");
  const Tensor counts = ignored ? not_equal(labels, *ignored) : full(n.graph(), shape_of(labels), true, DType::boolean);
  labels = where(counts, labels, 0);
  const Tensor weights =
      n.optional_input(2) ? where(counts, take(n.input(2), labels), 0) : cast(counts, n.input(0).dtype());
  const Tensor losses = where(counts, surprise(n.input(0), labels), 0) * weights;
  switch (n.choice<Summary>("reduction", {{"mean", Summary::mean}, {"sum", Summary::sum}, {"none", Summary::none}})) {
    case Summary::mean: return sum(losses) / sum(weights);
    case Summary::sum: return sum(losses);
    default: return losses;
  }
}

Tensor negative_log_likelihood(const OnnxNode& n) {
  return classification_loss(
      n, [](Tensor logs, Tensor labels) { return -squeeze(gather_elements(logs, expand_dims(labels, {1}), 1), {1}); });
}

Tensors softmax_cross_entropy(const OnnxNode& n) {
  return {classification_loss(n, [](Tensor logits, Tensor labels) { return cross_entropy(logits, labels, 1); }),
          log_softmax(n.input(0), 1)};
}

constexpr Lowering kLosses[] = {
    {"NegativeLogLikelihoodLoss", 12, negative_log_likelihood, {0, 2}},
    {"SoftmaxCrossEntropyLoss", 12, softmax_cross_entropy, {0, 2}},
};

}  // namespace

Lowerings loss_lowerings() { return kLosses; }

}  // namespace regraft::onnx
