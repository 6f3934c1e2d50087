// Attention, with and without heads.
#include <algorithm>
#include <cmath>

#include "formats/keras/lower/common.h"

namespace regraft::keras {
namespace {

using namespace ops;

/// MultiHeadAttention, and GroupQueryAttention, whose keys and values have fewer heads than its queries.
class Heads {
 public:
  explicit Heads(const Call& n) : n_(n), value_(argument("value")), key_(n.tensor("key") ? argument("key") : value_) {
    const int rank = n.x().rank();
    axes_ = is_plain() ? Axes{1} : n.integers("attention_axes", axis_range(1, rank - 1));
    // Before 3.12 they count from the end of a projection, which has the heads as one more axis.
    for (int64_t& axis : axes_) axis += axis >= 0 ? 0 : n.version() < Version{3, 12} ? rank + 1 : rank;
    if (normalize_axes(axes_, rank).empty() || std::ranges::min(axes_) < 0)
      fail("it cannot attend over the axes {} of {}", axes_, n.x()->type());
    for (const int64_t axis : axis_range(0, rank)) {
      if (std::ranges::count(axes_, axis) == 0) order_.push_back(axis);
    }
    order_.insert(order_.end(), axes_.begin(), axes_.end());
    order_.push_back(rank);
  }

  Tensors results() const {
    const Tensor queries = project(n_.x(), "query", 1);
    const double depth = static_cast<double>(n_.integer(n_.whichever({"key_dim", "head_dim"})));
    expect_size(n_.weight("query/kernel"), -1, static_cast<int64_t>(depth), "key_dim");
    expect_size(n_.weight("query/kernel"), -2, n_.integer(n_.whichever({"num_heads", "num_query_heads"})), "num_heads");
    const Tensor q = transpose(queries, order_);
    const Tensor keys = project(key_, "key", 1);
    const Tensor values = project(value_, "value", 1);
    const Tensor k = transpose(keys, order_);
    const Tensor v = transpose(values, order_);

    const Tensor leading = dims_between(q, 0, q.rank() - 1);
    const Tensor flat_scores = attention_scores(as_matrices(q), as_matrices(k), 1 / std::sqrt(depth));
    const Tensor weights = normalize(unflatten(flat_scores, {leading, dims_between(k, first_axis(), k.rank() - 1)}));
    const Tensor kept = unflatten(drop_out(n_, weights, n_.number("dropout", 0)), shape_of(flat_scores));
    Tensor y =
        transpose(unflatten(attend(kept, as_matrices(v)), {leading, dim_of(v, -1)}), inverse_permutation(order_));
    const Tensor gate = n_.flag("use_gate") ? sigmoid(project(n_.x(), "gate", 1)) : Tensor();
    y = project(gate ? y * gate : y, "attention_output", 2);
    Tensors results = {y, weights, queries, keys, values, y, gate};
    if (!n_.flag("return_attention_scores")) results.erase(results.begin() + 1);
    return results;
  }

 private:
  /// From 3.7 on, the plainest case bypasses the Softmax layer, and the option for the axes.
  bool is_plain() const {
    return n_.version() >= Version{3, 7} && n_.number("dropout", 0) == 0 && !n_.flag("return_attention_scores") &&
           n_.x().rank() == 3;
  }

  Tensor argument(std::string_view name) const {
    if (!n_.tensor(name)) fail("it is given no tensor as {}", quote(name));
    return n_.to_compute_dtype(n_.tensor(name));
  }

  /// Where the attended axes start, once they follow the batch and the heads.
  int64_t first_axis() const { return std::ssize(order_) - 1 - std::ssize(axes_); }
  Tensor as_matrices(Tensor x) const { return axes_.size() == 1 ? x : merge_axes(x, first_axis(), x.rank() - 1); }
  Tensor unflatten(Tensor x, const Sizes& shape) const { return axes_.size() == 1 ? x : reshape(x, shape); }

  /// Contracts the last `count` axes of `x` with the first of a kernel.
  Tensor project(Tensor x, const std::string& name, int count) const {
    const Tensor kernel = n_.weight(name + "/kernel");
    Tensor y = matmul(merge_axes(x, x.rank() - count, x.rank()), flatten_2d(kernel, count));
    if (n_.flag("use_bias", true)) y = y + reshape(n_.weight(name + "/bias"), {-1});
    return reshape(y, {dims_between(x, 0, x.rank() - count), dims_between(kernel, count, kernel.rank())});
  }

  /// [batch, queries, keys], or whatever broadcasts to it. Null if all keys are seen.
  Tensor allowed() const {
    const auto mask_of = [&](std::string_view slot, const Axes& new_axes) {
      const Tensor mask = n_.tensor(slot);
      return mask ? expand_dims(to_tensor(n_.graph(), mask, DType::boolean), new_axes) : mask;
    };
    // From 3.8 on, MultiHeadAttention takes only the mask that its query carries.
    const bool is_given = n_.tensor("query_mask") && (n_.op() != "MultiHeadAttention" || n_.version() < Version{3, 8});
    Tensor mask = both_masks(mask_of(is_given ? "query_mask" : "mask", {-1}),
                             both_masks(mask_of("value_mask", {-2}), mask_of("key_mask", {-2})));
    KeyRange range;
    if (n_.has("sliding_window")) range.behind = range.ahead = n_.integer("sliding_window") - 1;
    if (n_.flag("use_causal_mask")) range.ahead = 0;
    if (range.ahead)
      mask = both_masks(mask, expand_dims(visible_keys(dim_of(n_.x(), 1), dim_of(value_, 1), range), {0}));
    // By itself, Keras 2 lets it weigh the keys.
    return !mask && n_.is_keras2() ? n_.tensor("attention_mask") : both_masks(mask, mask_of("attention_mask", {}));
  }

  Tensor normalize(Tensor scores) const {
    Tensor mask = allowed();
    while (mask && mask.rank() < scores.rank()) mask = expand_dims(mask, {-2 * std::ssize(axes_) - 1});
    return masked_softmax(
        scores, is_plain() ? finite_mask(mask, scores) : softmax_mask(n_, mask, scores, "softmax_robust_masking"),
        axis_range(scores.rank() - std::ssize(axes_), scores.rank()));
  }

  const Call& n_;
  Tensor value_;
  Tensor key_;
  Axes axes_;
  /// Puts a projection in the order: batch, heads, attended axes, depth.
  Axes order_;
};

Weights projections(const Config& config) {
  Weights weights;
  for (const std::string name : {"query", "key", "gate", "value", "output"}) {
    if (name == "gate" && !config.flag("use_gate")) continue;
    for (const Weight& weight : kernel_and_bias(config))
      weights.push_back({(name == "output" ? "attention_output" : name) + "/" + weight.name, name + "_dense/"});
  }
  return weights;
}

/// Keras 3 hands the layer's activity regulariser to each projection.
std::vector<std::string> projected(const Config& config) {
  if (config.is_keras2() || !config.has("activity_regularizer")) return {};
  return std::vector<std::string>(config.flag("use_gate") ? 5 : 4);
}

/// The first argument is the queries, the values and perhaps the keys.
Tensors attend_by(const Call& n, Tensor (*score)(const Call&, Tensor, Tensor)) {
  const Tensor queries = n.x(0);
  const Tensor values = n.x(1);
  Tensor mask = n.mask(1) ? expand_dims(n.mask(1), {-2}) : Tensor();
  if (n.flag("use_causal_mask") || n.flag("causal"))
    mask = both_masks(mask, visible_keys(dim_of(queries, -2), dim_of(values, -2), {.ahead = 0}));
  const bool is_exact = n.version() >= Version{3, 16};
  const Tensor scores = score(n, queries, n.xs().back());
  const Tensor weights =
      drop_out(n, masked_softmax(scores, finite_mask(mask, scores, !is_exact, is_exact)), n.number("dropout", 0));
  const Tensor y = matmul(weights, values);
  return {n.mask(0) ? where(expand_dims(n.mask(0), {-1}), y, 0) : y, weights};
}

Tensor scaled(const Call& n, Tensor x) { return n.stored("scale") ? x * n.weight("scale") : x; }
Tensor pair_sums(Tensor queries, Tensor keys) { return expand_dims(queries, {-2}) + expand_dims(keys, {-3}); }

Tensor luong_scores(const Call& n, Tensor queries, Tensor keys) {
  const std::string mode = n.word("score_mode", "dot");
  if (mode == "dot") return scaled(n, matrix_product(queries, keys, {.transpose_b = true}));
  if (mode != "concat") unsupported("the score mode {} is not supported", quote(mode));
  return n.weight("concat_score_weight") * sum(tanh(scaled(n, pair_sums(queries, keys))), {-1});
}

Tensor bahdanau_scores(const Call& n, Tensor queries, Tensor keys) {
  return sum(scaled(n, tanh(pair_sums(queries, keys))), {-1});
}

Weights score_weights(const Config& config) {
  Weights weights;
  if (config.flag("use_scale")) weights.push_back({"scale"});
  if (config.word("score_mode", "dot") == "concat") weights.push_back({"concat_score_weight"});
  return weights;
}

size_t output_count(const Config& config) { return config.flag("return_attention_scores") ? 2 : 1; }

MaskFlow takes_masks(const Config& config, Masks) {
  return {.is_read = true, .passed_to = 1, .is_taken = config.version() >= Version{3, 8}};
}

constexpr std::string_view kWithHeads =
    "value key query_mask value_mask key_mask attention_mask return_attention_scores training use_causal_mask "
    "num_heads key_dim value_dim num_query_heads num_key_value_heads head_dim dropout use_bias use_gate output_shape "
    "attention_axes sliding_window flash_attention softmax_robust_masking query_shape key_shape value_shape";
constexpr std::string_view kWithoutHeads =
    "mask training return_attention_scores use_causal_mask use_scale score_mode dropout causal";

constexpr Lowering kAttentionLayers[] = {
    {"MultiHeadAttention", [](const Call& n) { return Heads(n).results(); }, kWithHeads, takes_masks, projections,
     output_count, Operands::all(), projected},
    {"GroupQueryAttention GroupedQueryAttention", [](const Call& n) { return Heads(n).results(); }, kWithHeads,
     reads_and_passes_mask, projections, output_count, Operands::all(), projected},
    {"Attention", [](const Call& n) { return attend_by(n, luong_scores); }, kWithoutHeads, reads_and_passes_mask,
     score_weights, output_count},
    {"AdditiveAttention", [](const Call& n) { return attend_by(n, bahdanau_scores); }, kWithoutHeads,
     reads_and_passes_mask, score_weights, output_count},
};

}  // namespace

Lowerings attention_layers() { return kAttentionLayers; }

}  // namespace regraft::keras
