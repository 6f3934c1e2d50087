// What onnxruntime's optimisers fuse standard ops into. Its plain quantised ops are in quantization.cpp.
#include "formats/onnx/activations.h"
#include "formats/onnx/lower/common.h"
#include "nn/quantization.h"

namespace regraft::onnx {
namespace {

using namespace ops;

Tensor fast_gelu(const OnnxNode& n) { return gelu(add_bias(n.input(0), n.optional_input(1)), true); }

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
  if (!n.has("activation")) return x;
  parameters.resize(2);
  const auto name = n.attr<std::string>("activation");
  if (name == "Clip") return clip(x, parameters[0], parameters[1]);
  const auto* found = std::ranges::find(kNamedActivations, name, &NamedActivation::name);
  if (found == std::end(kNamedActivations)) unsupported("the activation {} is not supported", quote(name));
  return Activation{found->activation.kind, parameters[0], parameters[1]}(x);
}

Tensor fused_gemm(const OnnxNode& n) {
  return activated(n, gemm(n), {n.attr("activation_alpha", 0.0f), n.attr("activation_beta", 0.0f)});
}

Tensor fused_conv(const OnnxNode& n) {
  return activated(n, add_bias(conv_with_bias(n), n.optional_input(3)), n.floats("activation_params"));
}

// Normalisations, all over the last axis.

Norm last_axis_norm(const OnnxNode& n, Tensor scale, Tensor bias) {
  return {{-1}, n.attr("epsilon", 1e-12f), scale, bias};
}

Tensors skip_layer_norm(const OnnxNode& n) {
  const Tensor total = add_bias(n.input(0) + n.input(1), n.optional_input(4));
  const Norm norm = last_axis_norm(n, n.input(2), n.optional_input(3));
  return {layer_norm(total, norm), mean(widened(total), {-1}, keep_dims), inverse_deviation(total, norm), total};
}

Tensors skip_rms_norm(const OnnxNode& n) {
  const Tensor total = add_bias(n.input(0) + n.input(1), n.optional_input(3));
  const Norm norm = last_axis_norm(n, n.input(2), {});
  return {rms_norm(total, norm), zeros_like(inverse_rms(total, norm)), inverse_rms(total, norm), total};
}

/// The tables, the scale and the bias are inputs 2 to 6. `read` gives one as floats, or some of its rows.
Tensors embed(const OnnxNode& n, Tensor positions, const std::function<Tensor(size_t input, Tensor rows)>& read) {
  const Tensor tokens = n.input(0);
  n.ignore("mask_index_type");  // Only says whether the second output is used.
  Tensor total = read(2, tokens) + read(3, positions ? positions : iota(dim_of(tokens, 1)));
  if (n.optional_input(1)) total = total + read(4, n.input(1));
  const Tensor lengths = n.optional_input(7) ? cast(sum(equal(n.input(7), 1), {1}), DType::int32)
                                             : full(n.graph(), {dim_of(tokens, 0)}, 0, DType::int32);
  return {layer_norm(total, last_axis_norm(n, read(5, {}), read(6, {}))), lengths, total};
}

Tensor rows_or_all(Tensor x, Tensor rows) { return rows ? take(x, rows) : x; }

Tensors embed_layer_norm(const OnnxNode& n) {
  return embed(n, n.optional_input(8), [&](size_t input, Tensor rows) { return rows_or_all(n.input(input), rows); });
}

/// The five scales follow the mask, and then come the five zero points.
Tensors quantized_embed_layer_norm(const OnnxNode& n) {
  return embed(n, {}, [&](size_t input, Tensor rows) {
    return dequantize({rows_or_all(n.input(input), rows), n.input(input + 6), n.input(input + 11)});
  });
}

// Attention.

/// A padding mask is lengths, ends followed by starts, or ones and zeros for [batch, keys] or [batch, queries, keys].
Tensor unpadded_keys(Tensor mask, Tensor scores) {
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

Tensor attend_with_penalty(const OnnxNode& n, Tensor queries, Tensor keys, Tensor values, Tensor mask, Tensor bias,
                           Tensor past_keys) {
  Tensor scores = add_bias(attention_scores(queries, keys, attention_scale(n)), bias);
  scores =
      masked_scores(scores, {mask ? unpadded_keys(mask, scores) : mask, n.attr("mask_filter_value", -10000.0f), true});
  Tensor visible;
  if (n.flag("unidirectional")) {
    // The first query is level with the first new key, and the last sees all keys, even if there are more of those.
    const KeyRange causal{.ahead = 0, .offset = past_keys ? dim_of(past_keys, -2) : past_keys};
    visible = visible_keys(dim_of(scores, 2), dim_of(scores, 3), causal) |
              equal(iota_along(scores, 2), dim_of(scores, 2) - 1);
  }
  return merge_heads(attend(masked_softmax(scores, {visible}), values));
}

/// Queries, keys and values lie side by side in `projected`, and the keys of `past` on top of its values.
Tensors attend_to_packed(const OnnxNode& n, Tensor projected, Tensor mask, Tensor past, Tensor bias) {
  n.expect_default("do_rotary");
  n.ignore("rotary_embedding_dim");  // Only for `do_rotary`.
  n.expect_default("past_present_share_buffer");
  Tensors parts =
      n.has("qkv_hidden_sizes") ? split_sizes(projected, n.integers("qkv_hidden_sizes"), 2) : split(projected, 3, 2);
  if (parts.size() != 3) fail("the attribute 'qkv_hidden_sizes' must have 3 entries");
  for (Tensor& part : parts) part = split_heads(part, n.attr<int64_t>("num_heads"));
  for (int i = 0; past && i < 2; ++i) parts[i + 1] = append_to_cache(take(past, i), parts[i + 1]);
  return {attend_with_penalty(n, parts[0], parts[1], parts[2], mask, bias, past),
          n.output_count() > 1 ? stack({parts[1], parts[2]}) : Tensor()};
}

Tensors packed_attention(const OnnxNode& n) {
  const Tensor projected = add_bias(matmul(n.input(0), n.input(1)), n.optional_input(2));
  return attend_to_packed(n, projected, n.optional_input(3), n.optional_input(4), n.optional_input(5));
}

Tensors quantized_attention(const OnnxNode& n) {
  const Tensor product =
      quantized_matmul({n.input(0), n.input(3), n.optional_input(6)}, {n.input(1), n.input(4), n.optional_input(7)});
  return attend_to_packed(n, product + n.input(2), n.optional_input(5), n.optional_input(8), {});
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
  const Tensor keys = append_to_cache(n.optional_input(6), parts[1]);
  const Tensor values = append_to_cache(n.optional_input(7), parts[2]);
  return {attend_with_penalty(n, parts[0], keys, values, n.optional_input(4), n.optional_input(5), n.optional_input(6)),
          keys, values};
}

/// Each sample has its own length, and its new keys and values go into a cache behind that many old ones.
Tensors group_query_attention(const OnnxNode& n) {
  for (const char* name : {"k_quant_type", "v_quant_type"}) n.choice<bool>(name, {{"NONE", true}});
  n.ignore("kv_cache_bit_width");  // Of a cache that is quantised.
  n.expect_default("qk_output");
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
  Tensor positions = expand_dims(offsets, {1}) + iota(steps);
  // Of a first prompt's positions, only the very first is read.
  if (const Tensor given = n.optional_input(9))
    positions = where(equal(steps, longest), take(reshape(given, {-1}), 0) + positions, given);
  for (int i = 0; i < 2; ++i) {
    const double epsilon =
        n.attr(i == 0 ? "q_norm_epsilon" : "k_norm_epsilon", static_cast<float>(n.attr("qk_norm_epsilon", 1e-6f)));
    if (const Tensor scale = n.optional_input(14 + i)) parts[i] = rms_norm(parts[i], {{-1}, epsilon, scale});
  }
  const bool interleaved = n.flag("rotary_interleaved");
  const Tensor cosines = n.optional_input(7);
  const Tensor sines = n.optional_input(8);
  for (int i = 0; n.flag("do_rotary") && i < 2; ++i)
    parts[i] = rotary_embedding(parts[i], cosines, sines, positions, interleaved);

  // A sliding cache has lost its first steps, and loses more once the new ones have been attended to.
  const int64_t window = n.attr("local_window_size", -1);
  const Tensor capacity = n.flag("sliding_window_cache") ? dim_of(n.input(3), 2) : Tensor();
  if (capacity) require(capacity, (capacity >= window) & (window > 0), "a sliding cache must hold its window");
  const Tensor lost = capacity ? evicted_steps(offsets, capacity, window) : Tensor();
  const auto in_cache = [&](Tensor step) { return lost ? step - lost : step; };
  const Tensor room = capacity ? capacity + steps : longest;
  const Tensor keys = write_to_cache(n.optional_input(3), parts[1], in_cache(offsets), room);
  const Tensor values = write_to_cache(n.optional_input(4), parts[2], in_cache(offsets), room);
  const auto present = [&](Tensor cache) {
    return capacity ? steps_of_cache(cache, in_cache(evicted_steps(lengths, capacity, window)), capacity) : cache;
  };

  Tensor scores = soft_cap(attention_scores(parts[0], keys, attention_scale(n)), n.attr("softcap", 0.0f));
  if (const Tensor bias = capacity ? Tensor() : n.optional_input(10))
    scores = scores + pad(bias, Shape(4), {0, 0, 0, dim_of(scores, 3) - dim_of(bias, 3)});
  KeyRange range{.offset = in_cache(offsets), .key_count = in_cache(lengths)};
  if (n.flag("causal", true)) range.ahead = 0;
  if (window >= 0) range.behind = window - 1;
  const AttentionMask mask{.visible = visible_keys(steps, dim_of(keys, 2), range), .zeroes = true};
  Tensor sinks = n.optional_input(11);
  if (n.attr("smooth_softmax", 0) > 0 && !sinks) sinks = full(n.graph(), {heads}, 0, scores.dtype());
  const Tensor weights = sinks ? softmax_with_sinks(masked_scores(scores, mask), sinks) : masked_softmax(scores, mask);
  return {merge_heads(attend(weights, values)), present(keys), present(values)};
}

/// Of time, height and width, the position that turns each pair of features.
Array sections_of(const OnnxNode& n, const Dim& pairs) {
  const Shape sizes = n.integers("mrope_section");
  const bool take_turns = n.flag("mrope_layout");
  const auto fits = [&](int64_t size) { return size >= 0 && size <= pairs.size(); };
  if (sizes.size() != 3 || !pairs.is_static() || !std::ranges::all_of(sizes, fits) ||
      pairs != sizes[0] + sizes[1] + sizes[2])
    fail("the sections {} do not divide {} pairs of features in three", sizes, pairs);
  Shape sections(pairs.size());
  for (int64_t i = 0; i < pairs.size(); ++i)
    sections[i] = take_turns ? (i < 3 * sizes[i % 3] ? i % 3 : 0) : int{i >= sizes[0]} + int{i >= sizes[0] + sizes[1]};
  return Array(sections);
}

Tensor rotate_at_positions(const OnnxNode& n) {
  n.expect_default("is_packed_batching");
  if (n.attr("scale", 1.0f) != 1) unsupported("only the default of the attribute 'scale' is supported");
  const Tensor input = n.input(0);
  const Dim pairs = n.input(2)->type().dim(1);
  const int64_t turned = n.attr("rotary_embedding_dim", 0);
  if (turned > 0) merge_dims(pairs * 2, turned, "the caches and rotary_embedding_dim");
  int64_t heads = n.attr("num_heads", 0);
  if (heads == 0 && input.rank() == 3)
    heads = constant_integer(truncate_divide(dim_of(input, 2), 2 * dim_of(n.input(2), 1)), "the number of heads");
  const Tensor x = split_heads(input, heads);
  // A lone position is that of the first step.
  const Tensor given = n.input(1);
  const auto angles = [&](Tensor table) {
    if (n.op() == "RotaryEmbedding")
      return take(table, given.rank() == 2 ? given : expand_dims(to_scalar(given) + iota(dim_of(x, 2)), {0}));
    const Tensor steps = take(moveaxis(with_rank(given, 3, "the positions"), 0, 2), sections_of(n, pairs), 2);
    return take(flatten(table), steps * dim_of(table, 1) + iota(dim_of(table, 1)));
  };
  const Tensor y = rotary_embedding(x, angles(n.input(2)), angles(n.input(3)), {}, n.flag("interleaved"));
  return input.rank() == 3 ? merge_heads(y) : y;
}

constexpr Lowering kFused[] = {
    {"com.microsoft.Gelu", 1, [](const OnnxNode& n) { return gelu(n.input(0)); }},
    {"com.microsoft.BiasGelu", 1, [](const OnnxNode& n) { return gelu(n.input(0) + n.input(1)); }, kAllInputs, {1}},
    {"com.microsoft.FastGelu", 1, fast_gelu, kAllInputs, {1}},
    {"com.microsoft.QuickGelu", 1, [](const OnnxNode& n) { return silu(n.input(0), n.attr("alpha", 1.702f)); }},
    {"com.microsoft.FusedMatMul", 1, fused_matmul, kAllInputs, kAllInputs},
    {"com.microsoft.FusedGemm", 1, fused_gemm, kAllInputs, kAllInputs},
    {"com.microsoft.FusedConv", 1, fused_conv, kAllInputs, {1, 2}},
    {"com.microsoft.SkipLayerNormalization", 1, skip_layer_norm, kAllInputs, {2, 3, 4}, "*,^,^,^,^"},
    {"com.microsoft.SkipSimplifiedLayerNormalization", 1, skip_rms_norm, kAllInputs, {2, 3}, "*,^,^,^"},
    {"com.microsoft.EmbedLayerNormalization", 1, embed_layer_norm, kAllInputs, {2, 3, 4, 5, 6}, "bs,bs,,,,,,bs,b?s"},
    {"com.microsoft.QEmbedLayerNormalization", 1, quantized_embed_layer_norm},
    {"com.microsoft.Attention", 1, packed_attention, kAllInputs, {1, 2}, "b~,,,b_|b__,_b~,b?~"},
    {"com.microsoft.QAttention", 1, quantized_attention, kAllInputs, {2}, "b~,,,,,b_|b__,,,_b~"},
    {"com.microsoft.MultiHeadAttention", 1, multi_head_attention, kAllInputs, {3}, "b~,b~,b~,,b_|b__,b?~,b~,b~"},
    {"com.microsoft.GroupQueryAttention",
     1,
     group_query_attention,
     kAllInputs,
     {11, 14, 15},
     "bs_,bs_,bs_,b~,b~,b|b_,,,,b_,b?~"},
    {"com.microsoft.RotaryEmbedding", 1, rotate_at_positions, kAllInputs, kNoInputs, "b~,b_,mr,mr"},
    {"com.microsoft.MRotaryEmbedding", 1, rotate_at_positions, kAllInputs, kNoInputs, "b~,_b_,mr,mr"},
};

}  // namespace

Lowerings fused_lowerings() { return kFused; }

}  // namespace regraft::onnx
