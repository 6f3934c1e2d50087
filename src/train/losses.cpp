#include <algorithm>

#include "nn/cross_entropy.h"
#include "nn/qdq.h"
#include "nn/regularization.h"
#include "ops/control_flow.h"
#include "ops/shape.h"
#include "regraft/train.h"
#include "train/classes.h"
#include "train/logits.h"

namespace regraft::losses {
namespace {

using namespace ops;

/// A sum of 16-bit floats would overflow, or stop growing.
DType loss_dtype(Tensor predictions) {
  return is_float(predictions.dtype()) ? promote(predictions.dtype(), DType::float32) : DType::float32;
}

/// Which elements of `like` count, by a mask over its first axes. A null mask stands for all of them, here and below.
Tensor spread(Tensor mask, Tensor like) {
  if (!mask) return {};
  return when_ranked("mask", {mask, stop_gradient(like)}, DType::boolean, [](const Tensors& in) {
    const int rank = in[1].rank();
    const Tensor aligned = in[0].rank() > rank ? any(in[0], axis_range(rank, in[0].rank()))
                                               : expand_dims(in[0], axis_range(in[0].rank(), rank));
    return broadcast_to(aligned, shape_of(in[1]));
  });
}

Tensor masked(Tensor x, Tensor counted) { return counted ? where(counted, x, zeros_like(x)) : x; }

Tensor reduce(Tensor losses, Tensor counted, Reduction reduction) {
  losses = masked(losses, counted);
  if (reduction == Reduction::none) return losses;
  if (reduction == Reduction::sum) return sum(losses);
  // A batch of nothing but padding teaches nothing, and should not end the training with 0 / 0.
  return counted ? sum(losses) / cast(maximum(sum(counted), 1), losses.dtype()) : mean(losses);
}

/// The labels, once `check` has passed their type and that of the predictions: now, and when the sizes are known.
Tensor checked(Tensor labels, Tensor predictions, const std::function<void(Tensor, Tensor)>& check) {
  check(labels, predictions);
  return defer(graph_of(labels), "labels", {labels, stop_gradient(predictions)}, labels->type(),
               [check](ir::Graph&, const Tensors& in) {
                 check(in[0], in[1]);
                 return in[0];
               });
}

/// The operands of a loss that compares element with element, in its dtype.
struct Pairs {
  Tensor labels;
  Tensor predictions;
  Tensor counted;

  Tensor error() const { return predictions - labels; }
};

Pairs pair_up(const Operand& labels, Tensor predictions) {
  predictions = dequantized(predictions);
  const Tensor mask = mask_of(predictions);
  predictions = to_tensor(graph_of(predictions), predictions, loss_dtype(predictions));
  // [n] against [n, 1] would broadcast to [n, n] and train to the mean.
  const Tensor given =
      checked(to_tensor(graph_of(predictions), labels, predictions.dtype()), predictions, [](Tensor a, Tensor b) {
        if (!compatible(a->type(), b->type()))
          fail("the labels must have the shape of the predictions, {}, but have {}", *b.shape(), *a.shape());
      });
  const Tensor counted = spread(mask, predictions);
  return {masked(given, counted), predictions, counted};
}

Tensor probabilities(Tensor labels) {
  return require(
      labels, all((labels >= -kRangeTolerance) & (labels <= 1 + kRangeTolerance)),
      "a label is not a probability from 0 to 1; divide a mask of 0 and 255 by 255, and make -1 and 1 into 0 "
      "and 1");
}

Tensor smoothed_cross_entropy(Tensor logits, Tensor labels, int64_t axis, double share) {
  if (share == 0) return cross_entropy(logits, labels, axis);
  // All terms read one tensor with the classes last, which can be chunked.
  if (labels.rank() == logits.rank()) labels = moveaxis(labels, axis, -1);
  logits = moveaxis(logits, axis, -1);
  return (1 - share) * cross_entropy(logits, labels) + share * (logsumexp(logits, {-1}) - mean(logits, {-1}));
}

Tensor counted_classes(Tensor classes, Tensor mask, std::optional<int64_t> ignore_index) {
  const Tensor unmasked = spread(mask, classes);
  if (!ignore_index) return unmasked;
  return unmasked ? unmasked & not_equal(classes, *ignore_index) : not_equal(classes, *ignore_index);
}

bool fit_each_other(const Dims& a, const Dims& b) { return compatible(Type{DType::int64, a}, Type{DType::int64, b}); }

/// Where both axes may hold the classes, it is the one whose size is fixed.
int axis_indexed_by(const Dims& labels, const Dims& logits) {
  const std::vector<int> axes = axes_indexed_by(labels, logits);
  const auto fixed = std::ranges::find_if(axes, [&](int axis) { return logits[axis].is_static(); });
  return fixed != axes.end() ? *fixed : axes.empty() ? -1 : axes[0];
}

/// Once the ranks are known.
class SoftmaxLoss {
 public:
  SoftmaxLoss(Tensor predictions, Tensor mask, const CrossEntropyOptions& options)
      : predictions_(predictions), mask_(mask), options_(options), last_(final_activation_of(predictions)) {
    if (!options_.axis && last_.axis) options_.axis = *last_.axis;
  }

  Tensor of_classes(Tensor classes) const {
    const int64_t axis = options_.axis.value_or(axis_indexed_by(classes->type().dims(), predictions_->type().dims()));
    classes = checked(classes, predictions_, [axis](Tensor labels, Tensor logits) {
      Dims wanted = logits->type().dims();
      wanted.erase(wanted.begin() + wrap_axis(axis, logits.rank()));
      if (fit_each_other(labels->type().dims(), wanted)) return;
      fail("with axis (--class-axis) {}, the logits {} need the labels {}, but got {}", axis, logits->type(), wanted,
           labels->type());
    });
    const Tensor counted = counted_classes(classes, mask_, options_.ignore_index);
    classes = masked(classes, counted);
    // An index would count from the end, but -1 and -100 are far more likely to be padding.
    classes = require(classes, all(classes >= 0), "a label is negative; if it marks padding, pass it as ignore_index");
    return reduce(along(axis, classes), counted, options_.reduction);
  }

  Tensor of_distributions(Tensor labels) const {
    labels = probabilities(masked(labels, spread(mask_, labels)));
    const auto reduced = [&](int64_t axis) -> Tensors {
      const Tensor losses = along(axis, labels);
      return {reduce(losses, spread(mask_, losses), options_.reduction)};
    };
    if (options_.axis || labels.rank() < 3 || mask_ || labels->type().dim(1) == 1)
      return reduced(options_.axis.value_or(-1))[0];
    // The shapes cannot tell channels first from channels last, but the labels can.
    return cond(
        distribution_fit(labels, 1) > distribution_fit(labels, -1), [&] { return reduced(1); },
        [&] { return reduced(-1); })[0];
  }

 private:
  Tensor along(int64_t axis, Tensor labels) const {
    const Tensor logits = logits_of(predictions_, last_, Activation::softmax, axis);
    return smoothed_cross_entropy(logits, labels, axis, options_.label_smoothing);
  }

  Tensor predictions_;
  Tensor mask_;
  CrossEntropyOptions options_;
  FinalActivation last_;
};

}  // namespace

std::vector<int> axes_indexed_by(const Dims& labels, const Dims& logits) {
  const auto rank = static_cast<int>(logits.size());
  std::vector<int> axes;
  for (const int axis : rank > 2 ? std::vector{rank - 1, 1} : std::vector<int>(rank > 0 ? 1 : 0, rank - 1)) {
    Dims rest = logits;
    rest.erase(rest.begin() + axis);
    if (fit_each_other(labels, rest)) axes.push_back(axis);
  }
  return axes;
}

Tensor distribution_fit(Tensor labels, int64_t axis) {
  // Probabilities are often written with two digits.
  constexpr double kSumTolerance = 0.02;
  const Tensor totals = sum(stop_gradient(labels), {axis});
  const Tensor is_one = abs(totals - 1) <= kSumTolerance;
  return cast(all(is_one), DType::int64) + cast(all(is_one | equal(totals, 0)), DType::int64);
}

Tensor accuracy(Tensor classes, Tensor scores, int64_t axis, std::optional<int64_t> ignore_index) {
  return reduce(cast(equal(argmax(scores, axis), classes), DType::float32),
                counted_classes(classes, mask_of(scores), ignore_index), Reduction::mean);
}

Tensor binary_accuracy(Tensor labels, Tensor predictions) {
  const Pairs pairs = pair_up(labels, predictions);
  const Tensor logits =
      logits_of(pairs.predictions, final_activation_of(dequantized(predictions)), Activation::sigmoid);
  return reduce(cast(equal(logits > 0, pairs.labels > 0.5), DType::float32), pairs.counted, Reduction::mean);
}

Tensor mean_squared_error(const Operand& labels, Tensor predictions, Reduction reduction) {
  const Pairs pairs = pair_up(labels, predictions);
  return reduce(square(pairs.error()), pairs.counted, reduction);
}

Tensor mean_absolute_error(const Operand& labels, Tensor predictions, Reduction reduction) {
  const Pairs pairs = pair_up(labels, predictions);
  return reduce(abs(pairs.error()), pairs.counted, reduction);
}

Tensor huber(const Operand& labels, Tensor predictions, double delta, Reduction reduction) {
  if (!(delta > 0)) fail("delta must be above 0, got {}", delta);
  const Pairs pairs = pair_up(labels, predictions);
  const Tensor error = pairs.error();
  const Tensor slope = clip(error, -delta, delta);
  return reduce(slope * (error - 0.5 * slope), pairs.counted, reduction);
}

Tensor sigmoid_cross_entropy(const Operand& labels, Tensor logits, Reduction reduction) {
  const Pairs pairs = pair_up(labels, logits);
  logits = logits_of(pairs.predictions, final_activation_of(dequantized(logits)), Activation::sigmoid);
  return reduce(softplus(logits) - probabilities(pairs.labels) * logits, pairs.counted, reduction);
}

Tensor softmax_cross_entropy(const Operand& labels, Tensor logits, const CrossEntropyOptions& options) {
  if (!(options.label_smoothing >= 0 && options.label_smoothing <= 1))
    fail("label_smoothing must be from 0 to 1, got {}", options.label_smoothing);
  logits = dequantized(logits);
  ir::Graph& graph = graph_of(logits);
  const DType dtype = loss_dtype(logits);
  const bool are_floats = is_float(labels.literal() ? labels.literal().dtype() : labels.tensor().dtype());
  Tensors operands = {to_tensor(graph, labels, are_floats ? dtype : DType::int64), to_float(logits)};
  if (const Tensor mask = mask_of(logits)) operands.push_back(mask);
  return when_ranked("softmax_cross_entropy", operands, dtype, [=](const Tensors& in) {
    const SoftmaxLoss loss(in[1], in.size() > 2 ? in[2] : Tensor(), options);
    if (!are_floats && in[0].rank() != in[1].rank()) return loss.of_classes(in[0]);
    if (options.ignore_index)
      fail(Error::Kind::dtype, "ignore_index needs integer labels, one for each row, but these are distributions");
    return loss.of_distributions(to_tensor(graph_of(in[0]), in[0], dtype));
  });
}

}  // namespace regraft::losses
