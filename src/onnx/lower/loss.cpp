#include "core/core.h"
#include "onnx/lower/table.h"

namespace regraft::onnx {
namespace {

using namespace ops;

enum class Summary : uint8_t { mean, sum, none };

/// The labels are input 1, and the weights of the classes input 2.
Tensor negative_log_likelihood(const OnnxNode& n, Tensor log_probabilities) {
  Tensor labels = as(n.input(1), DType::int64);
  const std::optional<int64_t> ignored = n.optional_integer("ignore_index");
  const Tensor counts = ignored ? not_equal(labels, *ignored) : full(n.graph(), shape_of(labels), true, DType::boolean);
  labels = where(counts, labels, 0);
  const Tensor weights =
      n.optional_input(2) ? where(counts, take(n.input(2), labels), 0) : cast(counts, log_probabilities.dtype());
  const Tensor picked = squeeze(gather_elements(log_probabilities, expand_dims(labels, {1}), 1), {1});
  const Tensor losses = where(counts, -picked, 0) * weights;
  switch (n.choice<Summary>("reduction", {{"mean", Summary::mean}, {"sum", Summary::sum}, {"none", Summary::none}})) {
    case Summary::mean: return sum(losses) / sum(weights);
    case Summary::sum: return sum(losses);
    default: return losses;
  }
}

Tensors softmax_cross_entropy(const OnnxNode& n) {
  const Tensor log_probabilities = log_softmax(n.input(0), 1);
  return {negative_log_likelihood(n, log_probabilities), log_probabilities};
}

constexpr Lowering kLosses[] = {
    {"NegativeLogLikelihoodLoss", 12, [](const OnnxNode& n) { return negative_log_likelihood(n, n.input(0)); }, {0, 2}},
    {"SoftmaxCrossEntropyLoss", 12, softmax_cross_entropy, {0, 2}},
};

}  // namespace

Lowerings loss_lowerings() { return kLosses; }

}  // namespace regraft::onnx
