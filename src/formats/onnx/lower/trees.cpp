// The tree ensembles of ai.onnx.ml.
#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "formats/onnx/coefficients.h"
#include "formats/onnx/lower/classical.h"
#include "nn/forest.h"

namespace regraft::onnx {
namespace {

using namespace ops;

/// A list with an entry for each of `count` nodes or votes. One that is optional is zeros by default.
Shape tree_column(const OnnxNode& n, const std::string& name, size_t count, bool is_optional = false) {
  Shape list = n.integers(name);
  if (list.empty() && is_optional) return Shape(count);
  if (list.size() != count) fail("the attribute {} has {} entries, and not {}", quote(name), list.size(), count);
  return list;
}

std::vector<double> thresholds_of(const OnnxNode& n, const char* name, size_t count) {
  for (const char* hint : {"nodes_hitrates", "nodes_hitrates_as_tensor", "nodes_values_as_tensor", name})
    n.ignore(hint);
  const Array given = floats_among(n.source().attrs, name);
  if (static_cast<size_t>(given.size()) != count) fail("the attribute {} must have {} floats", quote(name), count);
  return given ? given.to_doubles() : std::vector<double>();
}

Split::Test test_named(const std::string& mode) {
  constexpr std::string_view kModes[] = {"BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE",
                                         "BRANCH_GT",  "BRANCH_EQ", "BRANCH_NEQ"};
  const auto* found = std::ranges::find(kModes, mode);
  if (found == std::end(kModes)) unsupported("the node mode {} is not supported", quote(mode));
  return static_cast<Split::Test>(found - kModes);
}

/// The first form of the ops lists splits and leaves together, by the ids of their tree and their own. `voted` is the
/// word that the attributes of the votes start with.
Forest listed_forest(const OnnxNode& n, const std::string& voted) {
  const auto modes = n.attr<std::vector<std::string>>("nodes_modes");
  const size_t count = modes.size();
  const Shape trees = tree_column(n, "nodes_treeids", count);
  const Shape ids = tree_column(n, "nodes_nodeids", count);

  Forest forest;
  // By the id of a tree, the ids of its nodes with their places.
  std::unordered_map<int64_t, std::vector<std::pair<int64_t, int64_t>>> places;
  for (size_t i = 0, splits = 0; i < count; ++i) {
    const int64_t place = modes[i] == "LEAF" ? ~forest.leaves++ : static_cast<int64_t>(splits++);
    auto& nodes = places[trees[i]];
    if (nodes.empty()) forest.roots.push_back(place);
    nodes.emplace_back(ids[i], place);
  }
  for (auto& entry : places) std::ranges::sort(entry.second);
  const auto place_of = [&](int64_t tree, int64_t id) {
    const auto& nodes = places[tree];
    if (id >= 0 && id < std::ssize(nodes) && nodes[id].first == id) return nodes[id].second;
    const auto found = std::ranges::lower_bound(nodes, std::pair(id, INT64_MIN));
    if (found == nodes.end() || found->first != id) fail("the tree {} has no node {}", tree, id);
    return found->second;
  };

  const Shape features = tree_column(n, "nodes_featureids", count);
  const Shape if_true = tree_column(n, "nodes_truenodeids", count);
  const Shape if_false = tree_column(n, "nodes_falsenodeids", count);
  const Shape passes_missing = tree_column(n, "nodes_missing_value_tracks_true", count, true);
  const std::vector<double> thresholds = thresholds_of(n, "nodes_values", count);
  for (size_t i = 0; i < count; ++i) {
    if (modes[i] == "LEAF") continue;
    forest.splits.push_back({test_named(modes[i]), features[i], thresholds[i], passes_missing[i] != 0,
                             place_of(trees[i], if_true[i]), place_of(trees[i], if_false[i])});
  }

  forest.vote_targets = n.integers(voted + "_ids");
  const Shape vote_trees = tree_column(n, voted + "_treeids", forest.vote_targets.size());
  const Shape vote_nodes = tree_column(n, voted + "_nodeids", forest.vote_targets.size());
  // Old converters give splits weights too, which go to a leaf that nothing leads to.
  const int64_t unreached = forest.leaves;
  for (size_t i = 0; i < vote_trees.size(); ++i) {
    const int64_t place = place_of(vote_trees[i], vote_nodes[i]);
    forest.vote_leaves.push_back(place < 0 ? ~place : unreached);
    if (place >= 0) forest.leaves = unreached + 1;
  }
  return forest;
}

Tensor tree_inputs(const OnnxNode& n) { return examples_of(n, widened(n.input(0)).dtype()); }

Tensor tree_regressor(const OnnxNode& n) {
  using enum Forest::Aggregate;
  Forest forest = listed_forest(n, "target");
  forest.targets = n.attr("n_targets", 1);
  forest.aggregate =
      n.choice<Forest::Aggregate>("aggregate_function", {{"SUM", sum}, {"AVERAGE", mean}, {"MIN", min}, {"MAX", max}});
  const Tensor scores = forest_scores(tree_inputs(n), forest, coefficients(n, "target_weights"));
  return as(transformed(add_bias(scores, optional_coefficients(n, "base_values")), post_transform_of(n)),
            DType::float32);
}

Tensors tree_classifier(const OnnxNode& n) {
  const ClassLabels labels(n, "classlabels_int64s");
  const PostTransform transform = post_transform_of(n);
  const Tensor base = optional_coefficients(n, "base_values");
  Forest forest = listed_forest(n, "class");
  const auto all_go_to = [&](int64_t target) {
    return labels.count() == 2 && std::ranges::count(forest.vote_targets, target) == std::ssize(forest.vote_targets);
  };
  // With two classes, converters give only the score of the second, and mostly call it that of the first.
  const bool has_one_score = all_go_to(0) && (!base || base->type().dim(0) == 1);
  forest.targets = has_one_score ? 1 : labels.count();
  const Tensor scores = add_bias(forest_scores(tree_inputs(n), forest, coefficients(n, "class_weights")), base);
  const bool is_probability = has_only_positive_votes(n.source());
  const Tensor chosen = all_go_to(0) || all_go_to(1)
                            ? take(scores, forest.vote_targets.at(0), 1) > (is_probability ? 0.5 : 0)
                            : argmax(scores, 1);
  return {labels.at(chosen),
          as(has_one_score ? both_classes(scores, transform, is_probability) : transformed(scores, transform),
             DType::float32)};
}

template <class Enum>
Enum coded(std::string_view name, int64_t code, Enum last) {
  if (code < 0 || code > static_cast<int>(last)) unsupported("the code {} in {} is not supported", code, quote(name));
  return static_cast<Enum>(code);
}

Tensor tree_ensemble(const OnnxNode& n) {
  Forest forest{.roots = n.integers("tree_roots"),
                .targets = n.attr("n_targets", 1),
                .aggregate = coded("aggregate_function", n.attr("aggregate_function", 1), Forest::Aggregate::max),
                .vote_targets = n.integers("leaf_targetids")};
  while (forest.leaves < std::ssize(forest.vote_targets)) forest.vote_leaves.push_back(forest.leaves++);

  const Shape modes = n.attr<Array>("nodes_modes").to_integers();
  const size_t count = modes.size();
  const auto children = [&](const std::string& side) {
    Shape places = tree_column(n, "nodes_" + side + "nodeids", count);
    const Shape is_leaf = tree_column(n, "nodes_" + side + "leafs", count);
    for (size_t i = 0; i < count; ++i) places[i] = is_leaf[i] != 0 ? ~places[i] : places[i];
    return places;
  };
  const Shape if_true = children("true");
  const Shape if_false = children("false");
  const Shape features = tree_column(n, "nodes_featureids", count);
  const Shape passes_missing = tree_column(n, "nodes_missing_value_tracks_true", count, true);
  const std::vector<double> thresholds = thresholds_of(n, "nodes_splits", count);
  // A NaN ends the set of each split that has one.
  const auto members =
      n.has("membership_values") ? n.attr<Array>("membership_values").to_doubles() : std::vector<double>();
  auto member = members.begin();
  for (size_t i = 0; i < count; ++i) {
    Split split{coded("nodes_modes", modes[i], Split::Test::member),
                features[i],
                thresholds[i],
                passes_missing[i] != 0,
                if_true[i],
                if_false[i]};
    while (split.test == Split::Test::member && member != members.end() && !std::isnan(*member++))
      split.members.push_back(member[-1]);
    forest.splits.push_back(std::move(split));
  }
  const Tensor scores = forest_scores(tree_inputs(n), forest, widened(coefficients(n, "leaf_weights")));
  return as(transformed(scores, coded("post_transform", n.attr("post_transform", 0), PostTransform::probit)),
            n.input(0).dtype());
}

constexpr Lowering kTrees[] = {
    {"ai.onnx.ml.TreeEnsembleRegressor", 1, tree_regressor, Operands::from(1)},
    {"ai.onnx.ml.TreeEnsembleClassifier", 1, tree_classifier, Operands::from(1)},
    {"ai.onnx.ml.TreeEnsemble", 5, tree_ensemble, Operands::from(1)},
};

}  // namespace

Lowerings tree_lowerings() { return kTrees; }

}  // namespace regraft::onnx
