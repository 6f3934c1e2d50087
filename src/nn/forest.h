#pragma once

#include "ops/builder.h"

// Ensembles of decision trees.
namespace regraft::ops {

/// (x [rows, features], splits [count, 4], int64 roots [trees]) with TreeDepth; the int64 leaves [trees, rows]. A split
/// is a threshold, a feature, where to go if that is not above the threshold, and where else, all in the dtype of x.
/// A place to go is a split, or the complement of a leaf. The kernel trusts the table, which only `forest_scores`
/// makes.
extern const OpDef find_leaves_op;

struct TreeDepth {
  int64_t depth;
  bool operator==(const TreeDepth&) const = default;
  Attributes describe() const { return {{"depth", depth}}; }
};

struct Split {
  /// In the order of ONNX's codes.
  enum class Test : uint8_t { less_equal, less, greater_equal, greater, equal, not_equal, member };
  Test test;
  int64_t feature;
  double threshold;
  /// Whether NaN passes any test.
  bool passes_missing;
  /// Each is a split, or the complement of a leaf.
  int64_t if_true;
  int64_t if_false;
  std::vector<double> members = {};
};

struct Forest {
  enum class Aggregate : uint8_t { mean, sum, min, max };
  std::vector<Split> splits = {};
  /// As `if_true`.
  Shape roots = {};
  int64_t leaves = 0;
  int64_t targets = 1;
  Aggregate aggregate = Aggregate::sum;
  /// For each vote, the leaf that casts it and the target that gets it.
  Shape vote_leaves = {};
  Shape vote_targets = {};
};

/// [rows, targets], in the dtype of `votes`, which has the value of each. A target without a vote gets 0.
Tensor forest_scores(Tensor x, const Forest& forest, Tensor votes);

}  // namespace regraft::ops
