#pragma once

#include "ops/builder.h"

// The loss of a classifier. With a large vocabulary the logits outweigh every other activation, so nothing else of
// their size is kept for the derivative.
namespace regraft::ops {

/// (logits [..., classes], labels) gives [...]. The labels are int64 [...], or floats of the logits' type and shape.
extern const OpDef cross_entropy_op;

/// `-sum(labels * log_softmax(logits))` along `axis`, which the result lacks. Integer labels lack it too, and index it.
/// A class whose label is 0 adds nothing, even if its logit is minus infinity.
Tensor cross_entropy(Tensor logits, Tensor labels, int64_t axis = -1);

/// `-log_probabilities[label]` along `axis`.
Tensor negative_log_likelihood(Tensor log_probabilities, Tensor labels, int64_t axis);

struct WeightedLosses {
  Tensor losses;
  Tensor weights;
};

/// `loss(labels)` times the weight of each label's class, if there are `class_weights`. An ignored label weighs 0.
WeightedLosses weigh_by_class(Tensor labels, Tensor class_weights, std::optional<int64_t> ignore_index,
                              const std::function<Tensor(Tensor)>& loss);

}  // namespace regraft::ops
