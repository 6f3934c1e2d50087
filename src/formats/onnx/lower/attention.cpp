// Attention, and the other ops of language models.
#include <algorithm>
#include <limits>

#include "formats/onnx/lower/heads.h"
#include "formats/onnx/lower/table.h"
#include "nn/all.h"

namespace regraft::onnx {
namespace {

using namespace ops;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// The masks of an Attention as one term to add to the scores, or null if it has none.
Tensor attention_bias(const OnnxNode& n, Tensor scores) {
  const Tensor zero = to_tensor(n.graph(), 0, scores.dtype());
  Tensor bias;
  const auto hide_unless = [&](Tensor visible) { bias = masked(bias ? bias : zero, visible); };
  if (const Tensor given = n.optional_input(3)) {
    if (given.rank() == 0) fail("the mask must have an axis for the keys");
    // Keys beyond a short mask are hidden.
    const Tensor mask = given.dtype() == DType::boolean ? masked(zero, given) : as(given, scores.dtype());
    const Sizes missing{Array(Shape(mask.rank() - 1)), dim_of(scores, 3) - dim_of(mask, -1)};
    bias = pad(mask, Shape(mask.rank()), missing, PadMode::constant, -kInfinity);
  }
  Tensor offset = n.optional_input(4) ? dim_of(n.input(4), 2) : to_indices(n.graph(), 0);
  if (const Tensor lengths = n.optional_input(6)) {
    hide_unless(iota_along(scores, 3) < align_with_axis(lengths, 0, 4));
    offset = lengths - dim_of(scores, 2);
  }
  const Tensor ahead = steps_ahead(scores, offset);
  if (n.flag("is_causal")) hide_unless(ahead <= 0);
  if (const int64_t left = n.attr("left_window_size", -1); left >= 0) hide_unless(ahead >= -left);
  if (const int64_t right = n.attr("right_window_size", -1); right >= 0) hide_unless(ahead <= right);
  return bias;
}

Tensors attention(const OnnxNode& n) {
  const DType dtype = n.input(0).dtype();
  const int64_t key_heads = n.attr("kv_num_heads", 0);
  const Tensor queries = split_heads(widened(n.input(0)), n.attr("q_num_heads", 0));
  const Tensor keys = after_past(n.optional_input(4), split_heads(n.input(1), key_heads));
  const Tensor values = after_past(n.optional_input(5), split_heads(n.input(2), key_heads));

  const Tensor products = attention_scores(n, queries, keys);
  const Tensor capped = soft_capped(n, products);
  const Tensor bias = attention_bias(n, capped);
  const Tensor scores = bias ? capped + bias : capped;
  const DType precision = n.dtype("softmax_precision", scores.dtype());
  Tensor weights = softmax(as(scores, precision));
  if (bias) {
    // A query that sees no key gives zeros, and its NaNs must stay out of the gradient too.
    const Tensor blind = equal(max(bias, {-1}, keep_dims), -kInfinity);
    weights = where(blind, 0, softmax(as(where(blind, 0, scores), precision)));
  }
  const Tensor y = as(matmul(as(weights, scores.dtype()), repeat_heads(values, queries)), dtype);

  const Tensor stages[] = {products, capped, scores, weights};
  const int64_t stage = n.attr("qk_matmul_output_mode", 0);
  if (stage < 0 || stage >= std::ssize(stages)) unsupported("the qk_matmul_output_mode {} is not supported", stage);
  return {n.input(0).rank() == 3 ? merge_heads(y) : y, keys, values, as(stages[stage], dtype)};
}

Tensor flex_attention(const OnnxNode& n) {
  const Tensor queries = widened(n.input(0));
  const auto modified = [&](const char* name, Tensor x) {
    if (std::ranges::count(n.source().regions, name, &ir::Region::name) == 0) return x;
    const Tensors results = n.call(name, {x});
    if (results.size() != 1) fail("the subgraph {} must have one output", quote(name));
    return results[0];
  };
  const Tensor scores = as(attention_scores(n, queries, n.input(1)), n.dtype("softmax_precision", queries.dtype()));
  const Tensor weights = modified("prob_mod", softmax(modified("score_mod", scores)));
  return as(matmul(weights, repeat_heads(n.input(2), queries)), n.input(0).dtype());
}

Tensor rotary_embedding(const OnnxNode& n) {
  const Tensor x = split_heads(n.input(0), n.attr("num_heads", 0));
  const int64_t turned = n.attr("rotary_embedding_dim", 0);
  merge_dims(n.input(1)->type().dim(-1) * 2, turned > 0 ? Dim(turned) : x->type().dim(3),
             "the caches and the features");
  const auto angles = [&](size_t cache) {
    return n.optional_input(3) ? take(n.input(cache), n.input(3)) : n.input(cache);
  };
  const Tensor y = rotate(x, angles(1), angles(2), n.flag("interleaved"));
  return n.input(0).rank() == 3 ? merge_heads(y) : y;
}

/// A recurrence on a matrix for each head, [batch, heads, key features, value features].
Tensors linear_attention(const OnnxNode& n) {
  using Rule = std::pair<bool, bool>;
  const Rule rule = n.choice<Rule>(
      "update_rule",
      {{"gated_delta", {true, true}}, {"gated", {true, false}}, {"delta", {false, true}}, {"linear", {false, false}}});
  const bool is_gated = rule.first;
  const bool is_delta = rule.second;
  n.ignore("chunk_size");  // A hint for kernels.
  const auto key_heads = n.attr<int64_t>("kv_num_heads");
  const int64_t heads = std::max(n.attr("v_num_heads", 0), key_heads);
  const Tensor values = split_heads(widened(n.input(2)), heads);
  const Tensor keys = repeat_heads(split_heads(widened(n.input(1)), key_heads), values);
  Tensor queries = split_heads(widened(n.input(0)), n.attr<int64_t>("q_num_heads"));
  if (heads > key_heads) queries = repeat_heads(queries, values);
  const double scale = n.attr("scale", 0.0f);
  queries = scale != 0 ? queries * scale : queries / sqrt(cast(dim_of(queries, 3), queries.dtype()));

  // Each step gets its keys and decays as columns, and the rest as rows.
  const auto by_step = [](Tensor x, int64_t new_axis) { return expand_dims(moveaxis(x, 2, 0), {new_axis}); };
  Tensors sequences{by_step(queries, 3), by_step(keys, 4), by_step(values, 3)};
  if (is_gated) sequences.push_back(by_step(exp(split_heads(widened(n.input(4)), heads)), 4));
  if (is_delta) sequences.push_back(expand_dims(swapaxes(widened(n.input(5)), 0, 1), {3, 4}));
  const bool keeps_states = n.output_count() > 2;
  const auto step = [&](const Tensors& state, const Tensors& row) -> Scanned {
    const Tensor decayed = is_gated ? state[0] * row[3] : state[0];
    const Tensor update = is_delta ? row.back() * (row[2] - sum(row[1] * decayed, {2}, keep_dims)) : row[2];
    const Tensor next = decayed + row[1] * update;
    const Tensor y = squeeze(matmul(row[0], repeat_heads(next, row[0])), {2});
    return {{next}, keeps_states ? Tensors{y, next} : Tensors{y}};
  };
  const Tensor past = n.optional_input(3);
  const Sizes shape{dims_between(values, 0, 2), dim_of(keys, 3), dim_of(values, 3)};
  const auto [last, outputs] =
      scan(step, {past ? widened(past) : full(n.graph(), shape, 0, values.dtype())}, sequences);
  const DType dtype = n.input(0).dtype();
  const DType state_dtype = past ? past.dtype() : dtype;
  return {as(merge_heads(moveaxis(outputs[0], 0, 2)), dtype), as(last[0], state_dtype),
          keeps_states ? as(swapaxes(outputs[1], 0, 1), state_dtype) : Tensor()};
}

/// A depthwise convolution that looks only backwards, into a state if there is one.
Tensors causal_conv_with_state(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const Tensor weights = n.input(1);
  const int64_t dilation = n.attr("dilation", 1);
  const Tensor history = (dim_of(weights, 2) - 1) * dilation;
  const Tensor past =
      n.optional_input(3) ? n.input(3) : full(n.graph(), {dims_between(x, 0, 2), history}, 0, x.dtype());
  const Tensor all =
      concatenate({require(past, equal(dim_of(past, 2), history), "the state does not fit the kernel"), x}, 2);
  const int64_t channels = constant_integers(dim_of(weights, 0), "the number of channels")[0];
  Tensor y = convolve(all, weights, {{.dilations = {dilation}}, channels});
  if (n.optional_input(2)) y = y + per_channel(n.input(2), y);
  if (n.choice<bool>("activation", {{"none", false}, {"silu", true}, {"swish", true}}))
    y = as(widened(y) * sigmoid(widened(y)), y.dtype());
  return {y, slice(all, {dim_of(x, 2)}, {kPastEnd}, {2})};
}

/// Goes group by group, so that no matrix is copied for each row that uses it.
Tensor grouped_matmul(const OnnxNode& n) {
  const Tensor weights = n.input(1);
  const Tensor choices = as(n.input(2), DType::int64);
  const Matmul how{.transpose_b = n.attr("transB", 0) != 0};
  const Tensor groups = require(merge_axes(choices, 0, 2), all((choices >= 0) & (choices < dim_of(weights, 0))),
                                "a group index is out of range");
  const Tensor width = dim_of(weights, how.transpose_b ? 1 : 2);
  const Tensor zeros = full(n.graph(), {dim_of(groups, 0), width}, 0, weights.dtype());
  const Tensor rows = repeat(dim_of(weights, 0), {zeros}, [&](Tensor group, const Tensors& done) -> Tensors {
    const Tensor members = squeeze(argwhere(equal(groups, group)), {1});
    const Tensor inputs = take(n.input(0), truncate_divide(members, maximum(dim_of(choices, 1), 1)));
    return {put(done[0], members, matrix_product(inputs, take(weights, group), how), 0, Combine::add)};
  })[0];
  const Tensor y = reshape(rows, {shape_of(choices), width});
  return n.optional_input(3) ? y + take(n.input(3), choices) : y;
}

constexpr Lowering kAttention[] = {
    {"Attention", 23, attention},
    {"ai.onnx.preview.FlexAttention", 1, flex_attention},
    {"RotaryEmbedding", 23, rotary_embedding},
    {"LinearAttention", 27, linear_attention},
    {"CausalConvWithState", 27, causal_conv_with_state, Operands::all(), {1, 2}},
    {"GroupedMatMul", 29, grouped_matmul, Operands::all(), {1, 3}},
};

}  // namespace

Lowerings attention_lowerings() { return kAttention; }

}  // namespace regraft::onnx
