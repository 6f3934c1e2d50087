#pragma once

#include "formats/onnx/lower/node.h"

// What the attention ops share. A tensor with heads is [batch, heads, steps, features].
namespace regraft::onnx {

/// From [batch, steps, heads * features]. A tensor of rank 4 has its heads already.
Tensor split_heads(Tensor x, int64_t heads);
Tensor merge_heads(Tensor x);

/// Repeats each head of `x`, until it has as many as `like`.
Tensor repeat_heads(Tensor x, Tensor like);

/// Puts the steps of a cache, which may be null, in front.
Tensor after_past(Tensor past, Tensor x);

/// [batch, heads, queries, keys], times the attribute `scale`, which is by default one over the root of the features.
Tensor attention_scores(const OnnxNode& n, Tensor queries, Tensor keys);
/// Squashes scores into the bounds that the attribute `softcap` gives, if it does.
Tensor soft_capped(const OnnxNode& n, Tensor scores);
/// How many steps each key lies ahead of each query, if the first query is at step `offset`.
Tensor steps_ahead(Tensor scores, Tensor offset);
/// Minus infinity where a key is not `visible`.
Tensor masked(Tensor scores, Tensor visible);

/// Turns pairs of features by angles of shape [batch, steps, pairs]. Any further features stay as they are.
Tensor rotate(Tensor x, Tensor cosines, Tensor sines, bool interleaved);

}  // namespace regraft::onnx
