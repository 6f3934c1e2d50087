#include "formats/onnx/lower/table.h"
#include "nn/all.h"
#include "nn/cross_entropy.h"

namespace regraft::onnx {
namespace {

using namespace ops;

enum class LossReduction : uint8_t { mean, sum, none };

/// The scores are input 0, the labels input 1, and the weights of the classes input 2.
Tensor classification_loss(const OnnxNode& n, Tensor (*loss)(Tensor scores, Tensor labels, int64_t axis)) {
  const auto [losses, weights] =
      weigh_by_class(as(n.input(1), DType::int64), n.optional_input(2), n.optional_integer("ignore_index"),
                     [&](Tensor labels) { return loss(n.input(0), labels, 1); });
  switch (n.choice<LossReduction>(
      "reduction", {{"mean", LossReduction::mean}, {"sum", LossReduction::sum}, {"none", LossReduction::none}})) {
    case LossReduction::mean: return sum(losses) / sum(weights);
    case LossReduction::sum: return sum(losses);
    default: return losses;
  }
}

Tensor likelihood_loss(const OnnxNode& n) { return classification_loss(n, negative_log_likelihood); }

Tensors softmax_cross_entropy(const OnnxNode& n) {
  return {classification_loss(n, cross_entropy), log_softmax(n.input(0), 1)};
}

constexpr Lowering kLosses[] = {
    {"NegativeLogLikelihoodLoss", 12, likelihood_loss, {0, 2}},
    {"SoftmaxCrossEntropyLoss", 12, softmax_cross_entropy, {0, 2}},
};

}  // namespace

Lowerings loss_lowerings() { return kLosses; }

}  // namespace regraft::onnx
