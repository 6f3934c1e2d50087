#include "nn/attention.h"

#include "nn/indexing.h"
#include "ops/all.h"
#include "ops/operands.h"

namespace regraft::ops {
namespace {

constexpr double kHiddenScore = -std::numeric_limits<double>::infinity();

Tensor scaled_queries(Tensor queries, std::optional<double> scale) {
  return scale ? queries * *scale : queries / sqrt(cast(dim_of(queries, -1), queries.dtype()));
}

Tensor per_sample(Tensor x) { return x.rank() > 0 ? align_with_axis(x, 0, 4) : x; }

/// Of an empty cache, not even the number of features need be right.
bool holds_steps(Tensor cache) {
  return cache && !(cache.has_rank() && cache.rank() == 4 && cache->type().dim(2) == 0);
}

}  // namespace

Tensor split_heads(Tensor x, int64_t heads) {
  if (x.rank() == 4) return x;
  if (x.rank() != 3 || heads < 1) fail("cannot split {} into {} heads", x, heads);
  return swapaxes(reshape(x, {dims_between(x, 0, 2), heads, truncate_divide(dim_of(x, 2), heads)}), 1, 2);
}

Tensor merge_heads(Tensor x) { return merge_axes(swapaxes(x, 1, 2), 2, 4); }

Tensor repeat_heads(Tensor x, Tensor like) {
  if (x.rank() < 4 || like.rank() < 4 || x->type().dim(-3) == like->type().dim(-3)) return x;
  const Tensor heads = dim_of(like, -3);
  x = require(x, equal(fmod(heads, dim_of(x, -3)), 0), "the number of heads must be a multiple of that of the keys");
  return take(x, truncate_divide(iota(heads) * dim_of(x, -3), heads), -3);
}

Tensor rotary_embedding(Tensor x, Tensor cosines, Tensor sines, Tensor positions, bool interleaved) {
  cosines = expand_dims(positions ? take(cosines, positions) : cosines, {1});
  sines = expand_dims(positions ? take(sines, positions) : sines, {1});
  const Tensor pairs = dim_of(cosines, 3);
  const Tensor end = 2 * pairs;
  const Tensor first = interleaved ? slice(x, {0}, {end}, {3}, {2}) : slice(x, {0}, {pairs}, {3});
  const Tensor second = interleaved ? slice(x, {1}, {end}, {3}, {2}) : slice(x, {pairs}, {end}, {3});
  const Tensor both = stack({first * cosines - second * sines, first * sines + second * cosines}, interleaved ? 4 : 3);
  const Tensor turned = merge_axes(both, 3, 5);
  return turned->type().dim(3) == x->type().dim(3) ? turned
                                                   : concatenate({turned, slice(x, {end}, {kPastEnd}, {3})}, 3);
}

Tensor append_to_cache(Tensor cache, Tensor x) { return holds_steps(cache) ? concatenate({cache, x}, 2) : x; }

Tensor write_to_cache(Tensor cache, Tensor x, Tensor offsets, Tensor length) {
  if (!holds_steps(cache)) return x;
  const Tensor room = pad(cache, Shape(4), {0, 0, maximum(length - dim_of(cache, 2), 0), 0});
  const Tensor kept = where(iota_along(room, 2) < per_sample(offsets), room, 0);
  return put_along_axis(kept, broadcast_to(per_sample(offsets) + iota_along(x, 2), shape_of(x)), x, 2,
                        Combine::replace);
}

Tensor evicted_steps(Tensor steps, Tensor capacity, int64_t window) {
  const Tensor at_once = maximum(capacity - window + 1, 1);
  return at_once * truncate_divide(maximum(steps - capacity, 0) + at_once - 1, at_once);
}

Tensor steps_of_cache(Tensor cache, Tensor firsts, Tensor count) {
  return gather_batches(cache, expand_dims(firsts, {1}) + iota(count), 2, 1);
}

Tensor attention_scores(Tensor queries, Tensor keys, std::optional<double> scale) {
  keys = as(repeat_heads(keys, queries), queries.dtype());
  return matrix_product(scaled_queries(queries, scale), keys, {.transpose_b = true});
}

Tensor soft_cap(Tensor scores, double cap) { return cap > 0 ? tanh(scores / cap) * cap : scores; }

Tensor visible_keys(Tensor queries, Tensor keys, const KeyRange& range) {
  Tensor lead = iota(keys) - expand_dims(iota(queries), {1});
  if (range.offset) lead = lead - per_sample(range.offset);
  Tensor visible = range.key_count ? iota(keys) < per_sample(range.key_count) : Tensor();
  if (range.behind) visible = both_masks(visible, lead >= -*range.behind);
  return range.ahead ? both_masks(visible, lead <= *range.ahead) : visible;
}

Tensor masked_scores(Tensor scores, const AttentionMask& mask) {
  if (!mask.visible) return scores;
  const bool is_boolean = mask.visible.dtype() == DType::boolean;
  if (!mask.adds) return where(is_boolean ? mask.visible : mask.visible > 0.5, scores, mask.low_score);
  const Tensor low = to_tensor(graph_of(scores), mask.low_score, scores.dtype());
  return scores + (is_boolean ? where(mask.visible, 0, low) : (1 - as(mask.visible, scores.dtype())) * low);
}

Tensor masked_softmax(Tensor scores, const AttentionMask& mask, const Axes& axes) {
  scores = masked_scores(scores, mask);
  const Tensor weights = axes.size() == 1 ? softmax(scores, axes[0]) : exp(scores - logsumexp(scores, axes, keep_dims));
  return mask.zeroes ? masked_scores(weights, {mask.visible, 0}) : weights;
}

Tensor attention_bias(Tensor mask, Tensor visible, DType dtype) {
  if (mask && mask.dtype() == DType::boolean) return attention_bias({}, both_masks(mask, visible), dtype);
  if (!mask && !visible) return {};
  return masked_scores(mask ? as(mask, dtype) : to_tensor(graph_of(visible), 0, dtype), {visible});
}

Tensor safe_softmax(Tensor scores, Tensor bias) {
  if (!bias) return softmax(scores);
  // The inner choice keeps the NaNs of such a row out of the gradient too.
  const Tensor is_hidden = equal(max(bias, {-1}, keep_dims), kHiddenScore);
  return where(is_hidden, 0, softmax(where(is_hidden, 0, scores)));
}

Tensor softmax_with_sinks(Tensor scores, Tensor sinks) {
  const Tensor column = broadcast_to(align_with_axis(sinks, 1, 4), {dims_between(scores, 0, 3), 1});
  return slice(softmax(concatenate({scores, column}, 3)), {0}, {-1}, {3});
}

Tensor attend(Tensor weights, Tensor values) { return matmul(weights, repeat_heads(values, weights)); }

LinearAttention linear_attention(Tensor queries, Tensor keys, Tensor values, Tensor state, Tensor log_decays,
                                 Tensor rates, std::optional<double> scale) {
  // Each step gets its keys and decays as columns, and the rest as rows.
  const auto by_step = [](Tensor x, int64_t new_axis) { return expand_dims(moveaxis(x, 2, 0), {new_axis}); };
  Tensors sequences{by_step(scaled_queries(queries, scale), 3), by_step(repeat_heads(keys, values), 4),
                    by_step(values, 3)};
  if (log_decays) sequences.push_back(by_step(exp(log_decays), 4));
  if (rates) sequences.push_back(expand_dims(swapaxes(rates, 0, 1), {3, 4}));
  const auto step = [&](const Tensors& old, const Tensors& row) -> Scanned {
    const Tensor decayed = log_decays ? old[0] * row[3] : old[0];
    const Tensor update = rates ? row.back() * (row[2] - sum(row[1] * decayed, {2}, keep_dims)) : row[2];
    const Tensor next = decayed + row[1] * update;
    return {{next}, {squeeze(attend(row[0], next), {2}), next}};
  };
  const Sizes shape{dims_between(values, 0, 2), dim_of(keys, 3), dim_of(values, 3)};
  const auto [last, outputs] =
      scan(step, {state ? state : full(graph_of(values), shape, 0, values.dtype())}, sequences);
  return {moveaxis(outputs[0], 0, 2), last[0], swapaxes(outputs[1], 0, 1)};
}

}  // namespace regraft::ops
