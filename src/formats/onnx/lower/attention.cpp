// Attention, and the other ops of language models.
#include <algorithm>
#include <cmath>

#include "formats/onnx/lower/common.h"
#include "nn/experts.h"

namespace regraft::onnx {
namespace {

using namespace ops;

/// The masks of an Attention as one term to add to the scores, or null if it has none.
Tensor bias_of_masks(const OnnxNode& n, Tensor scores) {
  Tensor mask = attention_bias(n.optional_input(3), {}, scores.dtype());
  if (mask && mask.rank() == 0) fail("the mask must have an axis for the keys");
  // Keys beyond a short mask are hidden.
  if (mask) mask = pad_axes(mask, {-1}, {0}, {dim_of(scores, 3) - dim_of(mask, -1)}, -INFINITY);
  KeyRange range{.offset = n.optional_input(4) ? dim_of(n.input(4), 2) : Tensor(), .key_count = n.optional_input(6)};
  if (range.key_count) range.offset = range.key_count - dim_of(scores, 2);
  if (const int64_t left = n.attr("left_window_size", -1); left >= 0) range.behind = left;
  if (const int64_t right = n.attr("right_window_size", -1); right >= 0) range.ahead = right;
  if (n.flag("is_causal")) range.ahead = 0;
  return attention_bias(mask, visible_keys(dim_of(scores, 2), dim_of(scores, 3), range), scores.dtype());
}

Tensors lower_attention(const OnnxNode& n) {
  const DType dtype = n.input(0).dtype();
  const int64_t key_heads = n.attr("kv_num_heads", 0);
  const Tensor queries = split_heads(widened(n.input(0)), n.attr("q_num_heads", 0));
  const Tensor keys = append_to_cache(n.optional_input(4), split_heads(n.input(1), key_heads));
  const Tensor values = append_to_cache(n.optional_input(5), split_heads(n.input(2), key_heads));

  const Tensor products = attention_scores(queries, keys, attention_scale(n));
  const Tensor capped = soft_cap(products, n.attr("softcap", 0.0f));
  const Tensor bias = bias_of_masks(n, capped);
  const Tensor scores = add_bias(capped, bias);
  const Tensor weights = safe_softmax(as(scores, n.dtype("softmax_precision", scores.dtype())), bias);
  const Tensor y = as(attend(as(weights, scores.dtype()), values), dtype);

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
  const Tensor scores =
      as(attention_scores(queries, n.input(1), attention_scale(n)), n.dtype("softmax_precision", queries.dtype()));
  const Tensor weights = modified("prob_mod", softmax(modified("score_mod", scores)));
  return as(attend(weights, n.input(2)), n.input(0).dtype());
}

Tensor lower_rotary_embedding(const OnnxNode& n) {
  const Tensor x = split_heads(n.input(0), n.attr("num_heads", 0));
  const int64_t turned = n.attr("rotary_embedding_dim", 0);
  merge_dims(n.input(1)->type().dim(-1) * 2, turned > 0 ? Dim(turned) : x->type().dim(3),
             "the caches and the features");
  const Tensor y = rotary_embedding(x, n.input(1), n.input(2), n.optional_input(3), n.flag("interleaved"));
  return n.input(0).rank() == 3 ? merge_heads(y) : y;
}

Tensors lower_linear_attention(const OnnxNode& n) {
  const auto [is_gated, is_delta] = update_rule_of(n);
  n.expect_default("state_window");
  n.ignore("chunk_size");  // A hint for kernels.
  const auto key_heads = n.attr<int64_t>("kv_num_heads");
  const int64_t heads = std::max(n.attr("v_num_heads", 0), key_heads);
  const auto with_heads = [&](size_t input, int64_t count) { return split_heads(widened(n.input(input)), count); };
  const Tensor queries = with_heads(0, n.attr<int64_t>("q_num_heads"));
  const Tensor values = with_heads(2, heads);
  // onnxruntime's op counts only the heads of the values.
  const Tensor keys = n.record().domain.empty()
                          ? with_heads(1, key_heads)
                          : with_heads(1, constant_integer(truncate_divide(dim_of(n.input(1), 2), dim_of(queries, 3)),
                                                           "the number of heads"));
  const Tensor past = n.optional_input(3);
  const auto [y, state, states] =
      linear_attention(heads > n.attr<int64_t>("q_num_heads") ? repeat_heads(queries, values) : queries, keys, values,
                       past ? widened(past) : past, is_gated ? with_heads(4, heads) : Tensor(),
                       is_delta ? widened(n.input(5)) : Tensor(), attention_scale(n));
  const DType state_dtype = (past ? past : n.input(0)).dtype();
  return {as(merge_heads(y), n.input(0).dtype()), as(state, state_dtype), as(states, state_dtype)};
}

/// A depthwise convolution that looks only backwards, into a state if there is one.
Tensors causal_conv_with_state(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const Tensor weights = n.input(1);
  const int64_t dilation = n.attr("dilation", 1);
  n.expect_default("ndim", 1);
  n.expect_default("state_channels_last", -1);
  for (const char* extension : {"channels_last", "input_channel_offset", "input_channels", "state_length",
                                "state_update_capacity", "state_window"})
    n.expect_default(extension);
  const Tensor history = (dim_of(weights, 2) - 1) * dilation;
  const Tensor past =
      n.optional_input(3) ? n.input(3) : full(n.graph(), {dims_between(x, 0, 2), history}, 0, x.dtype());
  const Tensor all =
      concatenate({require(past, equal(dim_of(past, 2), history), "the state does not fit the kernel"), x}, 2);
  const int64_t channels = constant_integer(dim_of(weights, 0), "the number of channels");
  Tensor y = convolve(all, weights, {{.dilations = {dilation}}, channels});
  y = add_bias(y, per_channel(n.optional_input(2), y));
  if (n.choice<bool>("activation", {{"none", false}, {"silu", true}, {"swish", true}}))
    y = as(silu(widened(y)), y.dtype());
  return {y, slice(all, {dim_of(x, 2)}, {kPastEnd}, {2})};
}

Tensor grouped_matmul(const OnnxNode& n) {
  const Tensor weights = n.input(1);
  const Tensor choices = as(n.input(2), DType::int64);
  const Matmul how{.transpose_b = n.attr("transB", 0) != 0};
  const Tensor y =
      dispatch_to_experts(n.input(0), choices, dim_of(weights, 0), dim_of(weights, how.transpose_b ? 1 : 2),
                          [&](Tensor group, Tensor rows) { return matrix_product(rows, take(weights, group), how); });
  return n.optional_input(3) ? y + take(n.input(3), choices) : y;
}

constexpr Lowering kAttention[] = {
    {"Attention", 23, lower_attention, kAllInputs, kNoInputs, "b_q_|bq_,bhk_|bk_,bhk_|bk_,q?_|_q?_|b?_q?_,bhp_,bhp_,b"},
    {"ai.onnx.preview.FlexAttention", 1, flex_attention, kAllInputs, kNoInputs, "b~,bhk_,bhk_"},
    {"RotaryEmbedding", 23, lower_rotary_embedding, kAllInputs, kNoInputs, "b_s_|bs_,bsr|mr,bsr|mr,bs"},
    {"LinearAttention", 27, lower_linear_attention, kAllInputs, kNoInputs, "bs_,bs_,bs_,b~,bs_,bs_"},
    {"CausalConvWithState", 27, causal_conv_with_state, kAllInputs, {1, 2}, "bc_,c__,c,bc_"},
    {"com.microsoft.LinearAttention", 1, lower_linear_attention, kAllInputs, kNoInputs, "bs_,bs_,bs_,b~,bs_,bs_"},
    {"com.microsoft.CausalConvWithState", 1, causal_conv_with_state, kAllInputs, {1, 2}, "bc_,c__,c,bc_"},
    {"GroupedMatMul", 29, grouped_matmul, kAllInputs, {1, 3}},
};

}  // namespace

Lowerings attention_lowerings() { return kAttention; }

}  // namespace regraft::onnx
