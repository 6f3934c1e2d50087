// What onnxruntime's optimisers fuse standard ops into. Its plain quantised ops are in quantization.cpp.
#include <functional>

#include "formats/onnx/lower/heads.h"
#include "formats/onnx/lower/quantization.h"
#include "formats/onnx/lower/table.h"
#include "formats/onnx/lower/window.h"
#include "nn/all.h"

namespace regraft::onnx {
namespace {

using namespace ops;

Tensor plus_optional(Tensor x, Tensor term) { return term ? x + term : x; }

/// An attribute that regraft supports only at its default.
void expect_default(const OnnxNode& n, std::string_view name, int fallback = 0) {
  const int64_t value = n.attr(name, fallback);
  if (value != fallback) unsupported("the value {} of the attribute {} is not supported", value, quote(name));
}

// Products and convolutions.

Tensor fused_matmul(const OnnxNode& n) {
  const auto operand = [&](size_t input, const char* batch_flag, const char* flag) {
    Tensor x = n.input(input);
    if (n.flag(batch_flag)) x = moveaxis(x, 0, -2);
    return n.flag(flag) && x.rank() > 1 ? swapaxes(x, -1, -2) : x;
  };
  return matmul(operand(0, "transBatchA", "transA"), operand(1, "transBatchB", "transB")) * n.attr("alpha", 1.0f);
}

/// `parameters` are the activation's alpha and beta, or its bounds.
Tensor activated(const OnnxNode& n, Tensor x, std::vector<double> parameters) {
  using Kind = Activation::Kind;
  if (!n.has("activation")) return x;
  parameters.resize(2);
  if (n.attr<std::string>("activation") == "Clip") return clip(x, parameters[0], parameters[1]);
  const Kind kind = n.choice<Kind>("activation", {{"Relu", Kind::relu},
                                                  {"Tanh", Kind::tanh},
                                                  {"Sigmoid", Kind::sigmoid},
                                                  {"Softplus", Kind::softplus},
                                                  {"Softsign", Kind::softsign},
                                                  {"Elu", Kind::elu},
                                                  {"LeakyRelu", Kind::leaky_relu},
                                                  {"HardSigmoid", Kind::hard_sigmoid}});
  return Activation{kind, parameters[0], parameters[1]}(x);
}

Tensor fused_gemm(const OnnxNode& n) {
  const Tensor product = matrix_product(n.input(0), n.input(1), {n.flag("transA"), n.flag("transB")});
  const double beta = n.attr("beta", 1.0f);
  const Tensor y = plus_optional(product * n.attr("alpha", 1.0f), n.optional_input(2) ? n.input(2) * beta : Tensor());
  return activated(n, y, {n.attr("activation_alpha", 0.0f), n.attr("activation_beta", 0.0f)});
}

Tensor fused_conv(const OnnxNode& n) {
  Tensor y = convolve(n.input(0), n.input(1), convolution_of(n, n.input(1)));
  if (n.optional_input(2)) y = y + per_channel(n.input(2), y);
  using Floats = std::vector<double>;
  return activated(n, plus_optional(y, n.optional_input(3)),
                   n.has("activation_params") ? n.attr<Floats>("activation_params") : Floats());
}

// Normalisations, all over the last axis.

double epsilon(const OnnxNode& n) { return n.attr("epsilon", 1e-12f); }

Tensor normalized(const OnnxNode& n, Tensor x, Tensor scale, Tensor bias) {
  return plus_optional(as(standardize(widened(x), {-1}, epsilon(n)), x.dtype()) * scale, bias);
}

Tensors skip_layer_normalization(const OnnxNode& n) {
  const Tensor total = plus_optional(n.input(0) + n.input(1), n.optional_input(4));
  const Tensor x = widened(total);
  return {normalized(n, total, n.input(2), n.optional_input(3)), mean(x, {-1}, keep_dims),
          1 / sqrt(var(x, {-1}, keep_dims) + epsilon(n)), total};
}

Tensors skip_simplified_layer_normalization(const OnnxNode& n) {
  const Tensor total = plus_optional(n.input(0) + n.input(1), n.optional_input(3));
  const Tensor x = widened(total);
  const Tensor factor = 1 / sqrt(mean(square(x), {-1}, keep_dims) + epsilon(n));
  return {as(x * factor, total.dtype()) * n.input(2), zeros_like(factor), factor, total};
}

/// The tables, the scale and the bias are inputs 2 to 6. `read` gives one as floats, or some of its rows.
Tensors embed(const OnnxNode& n, Tensor positions, const std::function<Tensor(size_t input, Tensor rows)>& read) {
  const Tensor tokens = n.input(0);
  n.ignore("mask_index_type");  // Only says whether the second output is used.
  Tensor total = read(2, tokens) + read(3, positions ? positions : iota(dim_of(tokens, 1)));
  if (n.optional_input(1)) total = total + read(4, n.input(1));
  const Tensor lengths = n.optional_input(7) ? cast(sum(equal(n.input(7), 1), {1}), DType::int32)
                                             : full(n.graph(), {dim_of(tokens, 0)}, 0, DType::int32);
  return {normalized(n, total, read(5, {}), read(6, {})), lengths, total};
}

Tensor rows_or_all(Tensor x, Tensor rows) { return rows ? take(x, rows) : x; }

Tensors embed_layer_normalization(const OnnxNode& n) {
  return embed(n, n.optional_input(8), [&](size_t input, Tensor rows) { return rows_or_all(n.input(input), rows); });
}

/// The five scales follow the mask, and then come the five zero points.
Tensors quantized_embed_layer_normalization(const OnnxNode& n) {
  return embed(n, {}, [&](size_t input, Tensor rows) {
    return dequantize({rows_or_all(n.input(input), rows), n.input(input + 6), n.input(input + 11)});
  });
}

// Attention.

/// A padding mask is lengths, ends followed by starts, or ones and zeros for [batch, keys] or [batch, queries, keys].
Tensor visible_keys(Tensor mask, Tensor scores) {
  if (mask.rank() > 3) unsupported("a mask of rank {} is not supported", mask.rank());
  if (mask.rank() > 1) return expand_dims(mask > 0, axis_range(1, 5 - mask.rank()));
  const Tensor batch = dim_of(scores, 0);
  const Tensor size = dim_of(mask, 0);
  mask =
      require(mask, equal(size, batch) | equal(size, 2 * batch), "a mask must have one or two entries for each sample");
  const Tensors bounds = split(pad(mask, {0}, {2 * batch - size}), 2);
  const Tensor keys = iota_along(scores, 3);
  return (keys < align_with_axis(bounds[0], 0, 4)) & (keys >= align_with_axis(bounds[1], 0, 4));
}

Tensor attend(const OnnxNode& n, Tensor queries, Tensor keys, Tensor values, Tensor mask, Tensor bias,
              Tensor past_keys) {
  Tensor scores = plus_optional(attention_scores(n, queries, keys), bias);
  const double penalty = n.attr("mask_filter_value", -10000.0f);
  if (mask) scores = where(visible_keys(mask, scores), scores, scores + penalty);
  if (n.flag("unidirectional")) {
    // The first query is level with the first new key, and the last sees all keys, even if there are more of those.
    const Tensor ahead = steps_ahead(scores, past_keys ? dim_of(past_keys, -2) : to_indices(n.graph(), 0));
    scores = masked(scores, (ahead <= 0) | equal(iota_along(scores, 2), dim_of(scores, 2) - 1));
  }
  return merge_heads(matmul(softmax(scores), values));
}

/// Queries, keys and values lie side by side in `projected`, and the keys of `past` on top of its values.
Tensors attend_to_packed(const OnnxNode& n, Tensor projected, Tensor mask, Tensor past, Tensor bias) {
  expect_default(n, "do_rotary");
  expect_default(n, "rotary_embedding_dim");
  expect_default(n, "past_present_share_buffer");
  Tensors parts =
      n.has("qkv_hidden_sizes") ? split_sizes(projected, n.integers("qkv_hidden_sizes"), 2) : split(projected, 3, 2);
  if (parts.size() != 3) fail("the attribute 'qkv_hidden_sizes' must have 3 entries");
  for (Tensor& part : parts) part = split_heads(part, n.attr<int64_t>("num_heads"));
  for (int i = 0; past && i < 2; ++i) parts[i + 1] = after_past(take(past, i), parts[i + 1]);
  return {attend(n, parts[0], parts[1], parts[2], mask, bias, past),
          n.output_count() > 1 ? stack({parts[1], parts[2]}) : Tensor()};
}

Tensors packed_attention(const OnnxNode& n) {
  const Tensor projected = plus_optional(matmul(n.input(0), n.input(1)), n.optional_input(2));
  return attend_to_packed(n, projected, n.optional_input(3), n.optional_input(4), n.optional_input(5));
}

Tensors quantized_attention(const OnnxNode& n) {
  const Tensor projected = scaled_product({n.input(0), n.input(3), n.optional_input(6)},
                                          {n.input(1), n.input(4), n.optional_input(7)}, n.input(2));
  return attend_to_packed(n, projected, n.optional_input(5), n.optional_input(8), {});
}

Tensors multi_head_attention(const OnnxNode& n) {
  if (!n.optional_input(2)) unsupported("packed queries, keys and values are not supported");
  Tensors parts{n.input(0), n.input(1), n.input(2)};
  if (const Tensor bias = n.optional_input(3)) {
    const Tensor width = dim_of(parts[0], 2);
    const Tensors biases = split_sizes(bias, {width, width, dim_of(bias, 0) - 2 * width}, 0);
    // Keys and values that have their heads already have their bias too.
    for (size_t i = 0; i < parts.size(); ++i) parts[i] = parts[i].rank() == 3 ? parts[i] + biases[i] : parts[i];
  }
  for (Tensor& part : parts) part = split_heads(part, n.attr<int64_t>("num_heads"));
  const Tensor keys = after_past(n.optional_input(6), parts[1]);
  const Tensor values = after_past(n.optional_input(7), parts[2]);
  return {attend(n, parts[0], keys, values, n.optional_input(4), n.optional_input(5), n.optional_input(6)), keys,
          values};
}

/// Each sample has its own length, and its new keys and values go into a cache behind that many old ones.
Tensors group_query_attention(const OnnxNode& n) {
  if (n.attr("smooth_softmax", 0) > 0) unsupported("a smooth softmax is not supported");
  expect_default(n, "qk_output");
  expect_default(n, "causal", 1);
  const auto heads = n.attr<int64_t>("num_heads");
  const auto key_heads = n.attr<int64_t>("kv_num_heads");
  Tensors parts = n.optional_input(1)
                      ? Tensors{split_heads(n.input(0), heads), split_heads(n.input(1), key_heads),
                                split_heads(n.input(2), key_heads)}
                      : split_sizes(split_heads(n.input(0), heads + 2 * key_heads), {heads, key_heads, key_heads}, 1);
  const Tensor steps = dim_of(parts[0], 2);
  const Tensor lengths = reshape(as(n.input(5), DType::int64), {-1}) + 1;
  const Tensor longest = as(to_scalar(n.input(6)), DType::int64);
  // A first prompt is padded on the right.
  const Tensor offsets = where(equal(steps, longest), 0, lengths - steps);
  const Tensor positions = expand_dims(offsets, {1}) + iota(steps);

  const bool interleaved = n.flag("rotary_interleaved");
  const Tensor cosines = n.optional_input(7);
  const Tensor sines = n.optional_input(8);
  Tensor angles = positions;
  // Of a first prompt's positions, only the very first is read.
  if (const Tensor given = n.optional_input(9))
    angles = where(equal(steps, longest), take(reshape(given, {-1}), 0) + positions, given);
  for (int i = 0; n.flag("do_rotary") && i < 2; ++i)
    parts[i] = rotate(parts[i], take(cosines, angles), take(sines, angles), interleaved);
  const auto cached = [&](Tensor past, Tensor x) {
    if (!past) return x;
    const Tensor room = pad(past, Shape(4), {0, 0, maximum(longest - dim_of(past, 2), 0), 0});
    const Tensor kept = where(iota_along(room, 2) < align_with_axis(offsets, 0, 4), room, 0);
    return put_along_axis(kept, broadcast_to(expand_dims(positions, {1, 3}), shape_of(x)), x, 2, Combine::replace);
  };
  const Tensor keys = cached(n.optional_input(3), parts[1]);
  const Tensor values = cached(n.optional_input(4), parts[2]);

  Tensor scores = soft_capped(n, attention_scores(n, parts[0], keys));
  if (const Tensor bias = n.optional_input(10))
    scores = scores + pad(bias, Shape(4), {0, 0, 0, dim_of(scores, 3) - dim_of(bias, 3)});
  const Tensor ahead = steps_ahead(scores, offsets);
  Tensor visible = (ahead <= 0) & (iota_along(scores, 3) < align_with_axis(lengths, 0, 4));
  if (const int64_t window = n.attr("local_window_size", -1); window >= 0) visible = visible & (ahead > -window);
  const Tensor weights = where(visible, softmax(masked(scores, visible)), 0);
  return {merge_heads(matmul(weights, repeat_heads(values, scores))), keys, values};
}

Tensor rotary_embedding(const OnnxNode& n) {
  expect_default(n, "is_packed_batching");
  if (n.attr("scale", 1.0f) != 1) unsupported("only the default of the attribute 'scale' is supported");
  const Tensor input = n.input(0);
  const Dim pairs = n.input(2)->type().dim(1);
  const int64_t turned = n.attr("rotary_embedding_dim", 0);
  if (turned > 0) merge_dims(pairs * 2, turned, "the caches and rotary_embedding_dim");
  int64_t heads = n.attr("num_heads", 0);
  if (heads == 0 && input.rank() == 3) {
    heads = constant_integers(truncate_divide(dim_of(input, 2), 2 * dim_of(n.input(2), 1)), "the number of heads")[0];
  }
  const Tensor x = split_heads(input, heads);
  // A lone position is that of the first step.
  const Tensor given = n.input(1);
  const Tensor positions = given.rank() == 2 ? given : expand_dims(to_scalar(given) + iota(dim_of(x, 2)), {0});
  const Tensor y = rotate(x, take(n.input(2), positions), take(n.input(3), positions), n.flag("interleaved"));
  return input.rank() == 3 ? merge_heads(y) : y;
}

constexpr Operands kAll = Operands::all();

constexpr Lowering kFused[] = {
    {"com.microsoft.Gelu", 1, [](const OnnxNode& n) { return gelu(n.input(0)); }},
    {"com.microsoft.BiasGelu", 1, [](const OnnxNode& n) { return gelu(n.input(0) + n.input(1)); }, kAll, {1}},
    {"com.microsoft.FastGelu",
     1,
     [](const OnnxNode& n) { return gelu(plus_optional(n.input(0), n.optional_input(1)), true); },
     kAll,
     {1}},
    {"com.microsoft.QuickGelu", 1,
     [](const OnnxNode& n) { return n.input(0) * sigmoid(n.attr("alpha", 1.702f) * n.input(0)); }},
    {"com.microsoft.FusedMatMul", 1, fused_matmul, kAll, kAll},
    {"com.microsoft.FusedGemm", 1, fused_gemm, kAll, kAll},
    {"com.microsoft.FusedConv", 1, fused_conv, kAll, {1, 2}},
    {"com.microsoft.SkipLayerNormalization", 1, skip_layer_normalization, kAll, {2, 3, 4}},
    {"com.microsoft.SkipSimplifiedLayerNormalization", 1, skip_simplified_layer_normalization, kAll, {2, 3}},
    {"com.microsoft.EmbedLayerNormalization", 1, embed_layer_normalization, kAll, {2, 3, 4, 5, 6}},
    {"com.microsoft.QEmbedLayerNormalization", 1, quantized_embed_layer_normalization},
    {"com.microsoft.Attention", 1, packed_attention, kAll, {1, 2}},
    {"com.microsoft.QAttention", 1, quantized_attention, kAll, {2}},
    {"com.microsoft.MultiHeadAttention", 1, multi_head_attention, kAll, {3}},
    {"com.microsoft.GroupQueryAttention", 1, group_query_attention},
    {"com.microsoft.RotaryEmbedding", 1, rotary_embedding},
};

}  // namespace

Lowerings fused_lowerings() { return kFused; }

}  // namespace regraft::onnx
