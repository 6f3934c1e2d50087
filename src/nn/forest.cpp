#include "nn/forest.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "ir/assumptions.h"
#include "ops/all.h"
#include "ops/arrays.h"
#include "ops/operands.h"

namespace regraft::ops {
namespace {

constexpr double kEndless = std::numeric_limits<double>::infinity();

/// The splits of `find_leaves_op`, which has only one test. NaN fails it, so a split that sends NaN the other way reads
/// a second copy of the features, in which NaN is minus infinity.
class SplitTable {
 public:
  SplitTable(const Forest& forest, DType dtype) : dtype_(dtype), rows_(forest.splits.size()) {
    const auto check = [&](int64_t place) {
      if (place >= std::ssize(forest.splits) || ~place >= forest.leaves) fail("a tree leads to a node that it lacks");
    };
    std::ranges::for_each(forest.roots, check);
    for (const Split& split : forest.splits) {
      std::ranges::for_each(std::array{split.if_true, split.if_false}, check);
      if (split.feature < 0 || split.feature > INT32_MAX) fail("a tree reads the feature {}", split.feature);
      features_ = std::max(features_, split.feature + 1);
    }
    for (size_t i = 0; i < forest.splits.size(); ++i) {
      const Row row = row_for(forest.splits[i]);
      rows_[i] = row;
    }
    if (rows_.empty()) rows_.push_back({0, 0, -1, -1});
  }

  /// Whether a float32 can count its rows, leaves and features.
  bool fits_float32(const Forest& forest) const {
    return std::max({std::ssize(rows_), forest.leaves, 2 * features_}) <= 1 << 24;
  }

  Tensor features_of(Tensor x) const {
    require(x, dim_of(x, 1) >= features_, text("the trees read {} features, but are given fewer", features_));
    if (!reads_copy_) return x;
    x = slice(x, {0}, {features_}, {1});
    return concatenate({x, where(isnan(x), -kEndless, x)}, 1);
  }

  Array to_array() const {
    std::vector<double> entries;
    entries.reserve(4 * rows_.size());
    for (const auto& [threshold, feature, low, high] : rows_)
      entries.insert(entries.end(),
                     {threshold, static_cast<double>(feature), static_cast<double>(low), static_cast<double>(high)});
    return {entries, {std::ssize(rows_), 4}};
  }

  /// Of the longest path. Throws if one has no end.
  int64_t depth() const {
    Shape parents(rows_.size());
    for (const Row& row : rows_) {
      for (const int64_t child : {row.low, row.high}) parents[std::max<int64_t>(child, 0)] += child >= 0 ? 1 : 0;
    }
    Shape level;
    for (int64_t i = 0; i < std::ssize(rows_); ++i) {
      if (parents[i] == 0) level.push_back(i);
    }
    int64_t depth = 0;
    size_t visited = 0;
    for (; !level.empty(); ++depth) {
      visited += level.size();
      for (const int64_t row : std::exchange(level, {})) {
        for (const int64_t child : {rows_[row].low, rows_[row].high}) {
          if (child >= 0 && --parents[child] == 0) level.push_back(child);
        }
      }
    }
    if (visited < rows_.size()) fail("a tree has a cycle");
    return depth;
  }

 private:
  struct Row {
    double threshold;
    int64_t feature;
    int64_t low;
    int64_t high;
  };

  /// The largest number of the dtype that is not above `x`, or that is below it.
  double at_most(double x) const {
    const double near = dtype_ == DType::float32 ? static_cast<float>(x) : x;
    return near > x ? below(near) : near;
  }
  double below(double x) const {
    if (dtype_ == DType::float64) return std::nextafter(x, -kEndless);
    const auto near = static_cast<float>(x);
    return near < x ? near : std::nextafterf(near, -std::numeric_limits<float>::infinity());
  }

  int64_t add(const Row& row) {
    rows_.push_back(row);
    return std::ssize(rows_) - 1;
  }

  /// Goes to `low` below the threshold, and perhaps at it. NaN goes to `missing`, which is one of the two.
  Row comparison(int64_t feature, double threshold, bool is_strict, int64_t low, int64_t high, int64_t missing) {
    if (is_strict && threshold == -kEndless) return {kEndless, feature, high, missing};
    reads_copy_ |= missing != high;
    // Some runtimes take the subnormal number just below zero for zero.
    const double below_zero =
        dtype_ == DType::float32 ? -std::numeric_limits<float>::min() : -std::numeric_limits<double>::min();
    const double bound = !is_strict ? at_most(threshold) : threshold == 0 ? below_zero : below(threshold);
    return {bound, missing == high ? feature : features_ + feature, low, high};
  }

  /// A binary search among ascending members, for a number that is not NaN.
  int64_t search(const Split& split, std::span<const double> members, int64_t found, int64_t absent) {
    if (members.empty()) return absent;
    const size_t middle = members.size() / 2;
    const int64_t less = search(split, members.first(middle), found, absent);
    const int64_t more = search(split, members.subspan(middle + 1), found, absent);
    const int64_t up_to = add(comparison(split.feature, members[middle], true, less, found, found));
    return add(comparison(split.feature, members[middle], false, up_to, more, more));
  }

  Row row_for(const Split& split) {
    using enum Split::Test;
    const auto& [test, feature, threshold, passes_missing, if_true, if_false, listed] = split;
    const int64_t missing = passes_missing || test == not_equal ? if_true : if_false;
    if (test <= greater && std::isnan(threshold)) return {kEndless, feature, if_false, missing};
    if (test <= less) return comparison(feature, threshold, test == less, if_true, if_false, missing);
    if (test <= greater) return comparison(feature, threshold, test == greater_equal, if_false, if_true, missing);
    std::vector<double> members = test == member ? listed : std::vector{threshold};
    std::erase_if(members, [](double each) { return std::isnan(each); });
    std::ranges::sort(members);
    const int64_t numbers =
        test == not_equal ? search(split, members, if_false, if_true) : search(split, members, if_true, if_false);
    return {kEndless, feature, numbers, missing};
  }

  DType dtype_;
  std::vector<Row> rows_;
  int64_t features_ = 1;
  bool reads_copy_ = false;
};

/// What the leaves vote for.
class Ballot {
 public:
  Ballot(const Forest& forest, Tensor votes) : targets_(forest.targets) {
    using enum Forest::Aggregate;
    combine_ = forest.aggregate == min ? Combine::minimum : forest.aggregate == max ? Combine::maximum : Combine::add;
    if (targets_ < 1) fail("expected at least one target, got {}", targets_);
    merge_dims(votes->type().dim(0), forest.vote_leaves.size(), "the numbers of weights and of their leaves");
    merge_dims(votes->type().dim(0), forest.vote_targets.size(), "the numbers of weights and of their targets");
    // One more leaf, which never votes, fills up a last group of trees.
    Shape target_of(forest.leaves + 1, -1);
    bool has_one_target_each = targets_ > 1;
    for (size_t i = 0; i < forest.vote_leaves.size(); ++i) {
      const int64_t target = forest.vote_targets[i];
      if (target < 0 || target >= targets_) fail("a leaf has a weight for the target {} of {}", target, targets_);
      const int64_t earlier = std::exchange(target_of.at(forest.vote_leaves[i]), target);
      has_one_target_each &= earlier < 0 || earlier == target;
    }
    ir::Graph& graph = graph_of(votes);
    if (has_one_target_each) target_of_ = constant(graph, Array(target_of));

    const int64_t width = has_one_target_each ? 1 : targets_;
    const int64_t size = element_count({forest.leaves + 1, width});
    Shape places = forest.vote_leaves;
    bool is_in_order = true;
    for (int64_t i = 0; i < std::ssize(places); ++i) {
      places[i] = places[i] * width + (width > 1 ? forest.vote_targets[i] : 0);
      is_in_order &= places[i] == i;
    }
    values_ = is_in_order ? pad(votes, {0}, {size - std::ssize(places)}, PadMode::constant, neutral())
                          : put(full(graph, {size}, neutral(), votes.dtype()), Array(places), votes, 0, combine_);
    if (width > 1) values_ = reshape(values_, {forest.leaves + 1, width});
  }

  /// The tally of no trees: [rows, targets], or the other way round if each leaf has one target.
  Tensor start(Tensor rows) const {
    return full(graph_of(rows), target_of_ ? Sizes{targets_, rows} : Sizes{rows, targets_}, neutral(), values_.dtype());
  }

  Tensor count(Tensor tally, Tensor leaves) const {
    const Tensor values = take(values_, leaves);
    if (target_of_) return put_along_axis(tally, take(target_of_, leaves), values, 0, combine_);
    if (combine_ == Combine::add) return tally + extend_to_rank(sum(values, {0}), 2);
    return combine_ == Combine::maximum ? maximum(tally, extend_to_rank(max(values, {0}), 2))
                                        : minimum(tally, extend_to_rank(min(values, {0}), 2));
  }

  Tensor finish(Tensor tally) const {
    if (target_of_) tally = transpose(tally, {1, 0});
    return combine_ == Combine::add ? tally : where(equal(tally, neutral()), 0, tally);
  }

 private:
  double neutral() const { return combine_ == Combine::add ? 0 : combine_ == Combine::minimum ? kEndless : -kEndless; }

  int64_t targets_;
  Combine combine_;
  /// A vector, or a row for each leaf.
  Tensor values_;
  /// Null unless there are several targets, and no leaf votes for two.
  Tensor target_of_;
};

Tensors descend_together(const OpArgs& op) {
  const Tensor x = op.input(0);
  const auto column = [&](int index) { return take(op.input(1), index, 1); };
  const Tensor thresholds = column(0);
  const Tensor features = cast(column(1), DType::int64);
  const Tensor children = cast(flatten(slice(op.input(1), {2}, {4}, {1})), DType::int64);
  const Tensor entries = flatten(x);
  const Tensor row_starts = iota(dim_of(x, 0)) * dim_of(x, 1);
  const Tensor roots = broadcast_to(expand_dims(op.input(2), {1}), {dim_of(op.input(2), 0), dim_of(x, 0)});
  const auto step = [&](Tensor, const Tensors& places) -> Tensors {
    const Tensor split = maximum(places[0], 0);
    const Tensor is_low = take(entries, row_starts + take(features, split)) <= take(thresholds, split);
    // TensorFlow would turn a negation into the opposite test, which NaN fails too.
    return {where(places[0] < 0, places[0], take(children, 2 * split + 1 - cast(is_low, DType::int64)))};
  };
  return {-1 - repeat(to_indices(graph_of(x), op.params<TreeDepth>().depth), {roots}, step)[0]};
}

}  // namespace

constinit const OpDef find_leaves_op{
    .name = "find_leaves",
    .infer = [](const InferArgs& op) -> Types {
      return {{DType::int64, Dims{op.input(2).dim(0), op.input(0).dim(0)}}};
    },
    .decompose = descend_together,
    .differentiable = Operands::none(),
};

Tensor forest_scores(Tensor x, const Forest& forest, Tensor votes) {
  if (forest.roots.empty()) fail("there are no trees");
  ir::Graph& graph = graph_of(x);
  x = widened(with_rank(x, 2));
  const SplitTable table(forest, x.dtype());
  x = table.features_of(table.fits_float32(forest) ? x : as(x, DType::float64));
  const Tensor splits = constant(graph, table.to_array().cast(x.dtype()));
  const TreeDepth depth{table.depth()};
  const Ballot ballot(forest, votes);
  const auto count = [&](Tensor tally, Tensor roots) {
    return ballot.count(tally, emit(find_leaves_op, {x, splits, roots}, depth));
  };

  // With many rows, a few trees at a time keep the memory small.
  constexpr int64_t kGroup = 8;
  const auto trees = std::ssize(forest.roots);
  Tensor tally = ballot.start(dim_of(x, 0));
  if (trees <= kGroup || choose_by_sizes({x->type().dim(0)}, [](const Shape& sizes) { return sizes[0] < 1024; })) {
    tally = count(tally, constant(graph, Array(forest.roots)));
  } else {
    const int64_t groups = (trees + kGroup - 1) / kGroup;
    Shape roots = forest.roots;
    roots.resize(groups * kGroup, ~forest.leaves);
    const Tensor grouped = constant(graph, Array(roots, {groups, kGroup}));
    tally = repeat(to_indices(graph, groups), {tally}, [&](Tensor group, const Tensors& so_far) -> Tensors {
      return {count(so_far[0], take(grouped, group))};
    })[0];
  }
  return forest.aggregate == Forest::Aggregate::mean ? ballot.finish(tally) / trees : ballot.finish(tally);
}

}  // namespace regraft::ops
