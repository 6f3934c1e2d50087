// What onnxruntime-genai's builder writes beside attention: mixtures of experts, and the parts of gated delta networks.
#include <cmath>

#include "formats/onnx/lower/common.h"
#include "nn/experts.h"
#include "nn/quantization.h"

namespace regraft::onnx {
namespace {

using namespace ops;

/// One of an expert's products, counted from 0: `product(which, expert, x)`. Null if there is no third.
using ExpertProduct = std::function<Tensor(int, Tensor, Tensor)>;

Tensor feed_forward(const OnnxNode& n, Tensor expert, Tensor x, const ExpertProduct& product) {
  const double alpha = n.attr("activation_alpha", 1.0f);
  const double beta = n.attr("activation_beta", 0.0f);
  const double limit = n.attr("swiglu_limit", INFINITY);
  const int64_t fusion = n.attr("swiglu_fusion", 0);
  n.expect_default("swiglu_limit_after_activation");
  Tensor gate = product(0, expert, x);
  Tensor linear = product(2, expert, x);
  const std::string activation = n.has("activation_type") ? n.attr<std::string>("activation_type") : "relu";
  if (activation != "swiglu") {
    const auto activate =
        n.choice<Tensor (*)(Tensor)>("activation_type", {{"relu", relu},
                                                         {"gelu", [](Tensor y) { return gelu(y, true); }},
                                                         {"silu", [](Tensor y) { return silu(y); }},
                                                         {"identity", identity}});
    return product(1, expert, scale_and_shift(activate(gate), linear, {}));
  }
  if (!linear) {
    // The two halves of the first product take turns, unless it says that they follow each other.
    const Tensors halves =
        fusion == 2 ? split(gate, 2, 1)
                    : Tensors{slice(gate, {0}, {kPastEnd}, {1}, {2}), slice(gate, {1}, {kPastEnd}, {1}, {2})};
    gate = halves[0];
    linear = halves[1];
  }
  return product(1, expert, silu(minimum(gate, limit), alpha) * (clip(linear, -limit, limit) + beta));
}

/// The second input has the router's logits.
Tensor mix_experts(const OnnxNode& n, bool normalizes, const ExpertProduct& product) {
  n.expect_default("use_sparse_mixer");
  const Tensor x = flatten_2d(widened(n.input(0)), -1);
  const Tensor logits = with_rank(widened(n.input(1)), 2, "the router's logits");
  const auto [best, choices] = top_k(logits, n.attr("k", 1));
  const Tensor shares = normalizes ? softmax(best) : gather_elements(softmax(logits), choices, 1);
  const Tensor results =
      dispatch_to_experts(x, choices, dim_of(logits, 1), dim_of(x, 1),
                          [&](Tensor expert, Tensor rows) { return feed_forward(n, expert, rows, product); });
  return as(reshape(sum(results * expand_dims(shares, {2}), {1}), shape_of(n.input(0))), n.input(0).dtype());
}

Tensor of_expert(const OnnxNode& n, size_t input, Tensor expert) {
  return n.optional_input(input) ? take(n.input(input), expert) : Tensor();
}

Tensor expert_layer(Tensor x, Tensor weights, Tensor bias) {
  return add_bias(matmul(x, transpose(as(weights, x.dtype()), {1, 0})), bias ? as(bias, x.dtype()) : bias);
}

Tensor mixture_of_experts(const OnnxNode& n) {
  return mix_experts(n, n.flag("normalize_routing_weights"), [&](int which, Tensor expert, Tensor x) {
    const Tensor weights = of_expert(n, 2 + 2 * which, expert);
    return weights ? expert_layer(x, weights, of_expert(n, 3 + 2 * which, expert)) : weights;
  });
}

/// Each product has levels, scales and a bias, and after those come the three zero points.
Tensor quantized_mixture(const OnnxNode& n) {
  n.choice<bool>("quant_type", {{"int", true}});
  n.ignore("accuracy_level");  // The least that will do.
  if (n.attr("weights_prepacked", 0) > 0) unsupported("weights that are packed for a GPU are not supported");
  const int64_t block = n.attr("block_size", 0);
  const int64_t common_bits = n.attr("expert_weight_bits", 4);
  n.ignore("normalize_routing_weights");  // onnxruntime's CPU kernel always does.
  return mix_experts(n, true, [&](int which, Tensor expert, Tensor x) {
    const int64_t bits = n.attr(text("fc{}_expert_weight_bits", which + 1), static_cast<int>(common_bits));
    const Tensor levels = of_expert(n, 2 + 3 * which, expert);
    if (!levels) return levels;
    if (bits != 2 && bits != 4 && bits != 8) unsupported("weights of {} bits are not supported", bits);
    const Tensor scales = extend_to_rank(take(n.input(3 + 3 * which), expert), 2);
    Tensor zero_points = of_expert(n, 11 + which, expert);
    // With one for each row, those of several rows share a byte.
    if (zero_points && zero_points.rank() == 1)
      zero_points =
          as(expand_dims(slice(unpack_bytes(zero_points, bits), {0}, {dim_of(levels, 0)}, {0}), {1}), DType::float32);
    const int64_t columns = constant_integer(dim_of(levels, 1), "the length of the weights' rows") * 8 / bits;
    const Tensor weights = dequantize_matrix(
        {levels, scales, zero_points ? zero_points : to_indices(n.graph(), 1 << (bits - 1))},
        {1, block > 0 && n.input(3 + 3 * which).rank() == 3 ? block : columns, columns, bits}, x.dtype());
    return expert_layer(x, weights, of_expert(n, 4 + 3 * which, expert));
  });
}

/// Each run of as many features as the scale has is normalised by itself.
Tensor gated_rms_norm(const OnnxNode& n) {
  const Tensor x = widened(n.input(0));
  const Tensor scale = widened(n.input(1));
  const Tensor gate = widened(n.input(2));
  const Tensor groups = reshape(x, {-1, dim_of(scale, 0)});
  const Tensor normed = reshape(rms_norm(groups, {{-1}, n.attr("epsilon", 1e-5f), scale}), shape_of(x));
  const bool is_sigmoid = n.choice<bool>("activation", {{"silu", false}, {"swish", false}, {"sigmoid", true}});
  return as(normed * (is_sigmoid ? sigmoid(gate) : silu(gate)), n.input(0).dtype());
}

Tensors linear_attention_gate(const OnnxNode& n) {
  const Tensor log_decays = as(n.input(2) * softplus(widened(n.input(0)) + n.input(1)), n.input(0).dtype());
  return {log_decays, n.optional_input(3) ? sigmoid(n.input(3)) : Tensor()};
}

/// The operands are [batch, steps, heads, features], and the state has the features of the values first.
Tensors gated_delta_net(const OnnxNode& n) {
  n.expect_default("state_update_capacity");
  n.ignore("chunk_size");  // A hint for kernels.
  const auto with_heads = [&](size_t input) {
    if (!n.optional_input(input) || n.input(input).rank() != 4) unsupported("packed tokens or heads are not supported");
    return swapaxes(widened(n.input(input)), 1, 2);
  };
  const bool normalizes = n.flag("qk_l2_norm");
  const auto unit = [&](Tensor x) { return normalizes ? x / sqrt(sum(square(x), {-1}, keep_dims) + 1e-12) : x; };
  const auto [is_gated, is_delta] = update_rule_of(n);
  const int gating =
      n.choice<int>("gate_activation", {{"none", 0}, {"softplus", 1}, {"qwen", 1}, {"sigmoid", 2}, {"kda", 2}});
  const double lowest = n.attr("gate_lower_bound", -5.0f);
  Tensor log_decays = is_gated ? extend_to_rank(widened(n.input(4)), 4) : Tensor();
  if (is_gated && gating > 0) {
    const Tensor rate = expand_dims(exp(n.input(7)), {1});
    const Tensor shifted = log_decays + reshape(n.input(8), {dim_of(rate, 0), -1});
    log_decays = gating == 1 ? -rate * softplus(shifted) : lowest * sigmoid(rate * shifted);
  }
  Tensor rates = is_delta ? widened(n.input(5)) : Tensor();
  if (n.choice<bool>("beta_activation", {{"none", false}, {"sigmoid", true}}) && rates) rates = sigmoid(rates);
  const Tensor values = with_heads(2);
  const Tensor past = n.optional_input(6);
  const LinearAttention result = linear_attention(
      repeat_heads(unit(with_heads(0)), values), unit(with_heads(1)), values, past ? swapaxes(past, 2, 3) : past,
      is_gated ? swapaxes(log_decays, 1, 2) : log_decays, rates, attention_scale(n));
  return {as(swapaxes(result.output, 1, 2), n.input(0).dtype()), swapaxes(result.state, 2, 3)};
}

constexpr Lowering kGenerative[] = {
    {"com.microsoft.MoE", 1, mixture_of_experts, kAllInputs, Operands::from(2), ",_e,e~,e_,e~,e_,e~,e_"},
    {"com.microsoft.QMoE", 1, quantized_mixture, kAllInputs, {4, 7, 10}, ",_e,e~,e~,e_,e~,e~,e_"},
    {"com.microsoft.GatedRMSNorm", 1, gated_rms_norm, kAllInputs, {1}, "*,_,*"},
    {"com.microsoft.GatedAdd", 1, [](const OnnxNode& n) { return n.input(0) + n.input(1) * n.input(2); }},
    {"com.microsoft.LinearAttentionGate", 1, linear_attention_gate, kAllInputs, {1, 2}},
    {"com.microsoft.GatedDeltaNet", 1, gated_delta_net, kAllInputs, {7, 8}},
};

}  // namespace

Lowerings generative_lowerings() { return kGenerative; }

}  // namespace regraft::onnx
