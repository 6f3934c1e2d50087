#pragma once

#include <optional>
#include <vector>

#include "regraft/train.h"

// The loss and the metrics of examples that are run in parts: on several processes, or batch after batch.
namespace regraft::train {

/// One sum over the examples divided by another, such as the losses by the number of labels that are not padding.
struct Ratio {
  Tensor total;
  Tensor count;
  /// What the count becomes before it divides: a float, and kept from zero.
  Tensor divisor;
};

/// Takes scores apart into terms that add up over the parts. A mean over examples counts by its part's share of them.
/// A ratio is taken of the sums over all parts, since each may have another number of labels.
class ScoreTerms {
 public:
  /// The first score is the loss, which is reported with the `penalty`, if there is one. `inputs` are those that differ
  /// among the parts.
  ScoreTerms(NamedTensors scored, Tensor penalty, const Tensors& inputs);

  const Tensors& terms() const { return terms_; }
  /// Those in the loss.
  const std::vector<Ratio>& loss_ratios() const { return loss_ratios_; }

  /// What a part adds to each term, as a float64 vector. `values` starts with its own terms.
  Array contribution(const std::vector<Array>& values, double share) const;
  /// From the sum of the contributions.
  Scores scores(const std::vector<double>& totals) const;

 private:
  NamedTensors scored_;
  std::vector<Ratio> loss_ratios_;
  /// The operands of `combine_`, the other scores, and the penalty.
  Tensors terms_;
  std::vector<bool> is_sum_;
  size_t operand_count_ = 0;
  /// Gives the scores that hold a ratio, which `has_ratio_` flags.
  std::optional<Function> combine_;
  std::vector<bool> has_ratio_;
};

}  // namespace regraft::train
