#pragma once

#include <limits>

#include "ops/builder.h"

// Attention is `attend(masked_softmax(attention_scores(q, k), mask), v)`. A tensor with heads is [batch, heads, steps,
// features], and keys and values may have fewer heads than queries.
namespace regraft::ops {

/// From [batch, steps, heads * features]. A tensor of rank 4 has its heads already.
Tensor split_heads(Tensor x, int64_t heads);
Tensor merge_heads(Tensor x);
/// Repeats each head of `x`, until it has as many as `like`.
Tensor repeat_heads(Tensor x, Tensor like);

/// Turns pairs of features by angles of shape [batch, steps, pairs], or by the rows of tables that `positions` picks.
/// Any further features stay as they are.
Tensor rotary_embedding(Tensor x, Tensor cosines, Tensor sines, Tensor positions, bool interleaved);

/// Puts the steps of a key-value cache, which may be null, in front.
Tensor append_to_cache(Tensor cache, Tensor x);
/// Writes each sample's steps behind the first `offsets` of the cache, which grows to `length`. Zeros follow them.
Tensor write_to_cache(Tensor cache, Tensor x, Tensor offsets, Tensor length);

/// How many of so many steps a cache has lost that, whenever it is full, keeps only what the next step's window needs.
Tensor evicted_steps(Tensor steps, Tensor capacity, int64_t window);
/// Of each sample, `count` steps from its entry of `firsts` on.
Tensor steps_of_cache(Tensor cache, Tensor firsts, Tensor count);

/// [..., queries, keys]. The scale is by default one over the root of the features.
Tensor attention_scores(Tensor queries, Tensor keys, std::optional<double> scale = {});
/// Squashes scores into (-cap, cap), unless that is 0.
Tensor soft_cap(Tensor scores, double cap);

/// Which keys a query sees. A vector has an entry for each sample.
struct KeyRange {
  /// How many steps it looks back and ahead, if not all. Causal attention looks 0 ahead.
  std::optional<int64_t> behind = {};
  std::optional<int64_t> ahead = {};
  /// The step of the first query, if not 0.
  Tensor offset = {};
  Tensor key_count = {};
};

/// Booleans that broadcast against the scores of this many queries and keys. Null if all keys are seen.
Tensor visible_keys(Tensor queries, Tensor keys, const KeyRange& range);
/// Either may be null.
inline Tensor both_masks(Tensor a, Tensor b) { return a && b ? a & b : a ? a : b; }

/// The ways of hiding a key differ for a query that sees none.
struct AttentionMask {
  /// Null if nothing is hidden. With `adds`, numbers weigh the keys.
  Tensor visible = {};
  double low_score = -std::numeric_limits<double>::infinity();
  /// The low score is added to the key's own, so that a gradient still reaches that.
  bool adds = false;
  /// Hidden keys get the weight 0 even in such a row, and not equal shares or NaN.
  bool zeroes = false;
};

Tensor masked_scores(Tensor scores, const AttentionMask& mask);
Tensor masked_softmax(Tensor scores, const AttentionMask& mask, const Axes& axes = {-1});

/// A boolean or additive `mask` and the `visible` keys, either of which may be null, as one term to add to the scores.
Tensor attention_bias(Tensor mask, Tensor visible, DType dtype);
/// For scores that include the `bias`, if there is one. A query that it leaves no key gets zeros, and no gradient.
Tensor safe_softmax(Tensor scores, Tensor bias);

/// As if each head had one more key, with this score and no value.
Tensor softmax_with_sinks(Tensor scores, Tensor sinks);

Tensor attend(Tensor weights, Tensor values);

struct LinearAttention {
  Tensor output;
  /// [batch, heads, key features, value features], and the same after each step, with the steps as axis 1.
  Tensor state;
  Tensor states;
};

/// A recurrence on a matrix for each head. Null `log_decays` leave the state ungated, and `rates`, of shape [batch,
/// steps, heads], choose the delta rule. The initial `state` may be null too.
LinearAttention linear_attention(Tensor queries, Tensor keys, Tensor values, Tensor state, Tensor log_decays,
                                 Tensor rates, std::optional<double> scale);

}  // namespace regraft::ops
