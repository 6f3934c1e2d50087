#pragma once

#include "ops/builder.h"

// Connectionist temporal classification.
namespace regraft::ops {

struct CtcTargets {
  /// [batch, longest], of which each row counts up to its length.
  Tensor labels;
  Tensor lengths;
  /// [batch]: how many steps of the logits count.
  Tensor steps;
  Tensor blank;
  /// Whether a label may last for several steps, so that a blank must part two equal ones.
  bool merges_repeats = true;
};

/// For each example, minus the log of the probability of all alignments. The logits are [steps, batch, classes].
/// Without an alignment it is infinite, and its gradient is the softmax, as in TensorFlow.
Tensor ctc_loss(Tensor logits, const CtcTargets& targets);

}  // namespace regraft::ops
