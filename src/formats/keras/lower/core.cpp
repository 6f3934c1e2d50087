// Dense layers, embeddings, masking, and the parts of wrappers and of keras.applications.
#include "formats/keras/lower/common.h"
#include "ops/surrogate.h"

namespace regraft::keras {
namespace {

using namespace ops;

Tensor dense(const Call& n) {
  const Tensor kernel = with_rank(n.weight("kernel"), 2, "the kernel");
  expect_size(kernel, 1, n.integer("units"), "units");
  const Tensor y = matmul(n.x(), kernel);
  return activate(n, n.flag("use_bias", true) ? y + n.weight("bias") : y);
}

/// Its kernel is rounded to -1, 0 and 1, and the gradient passes straight through that.
Tensor ternary_dense(const Call& n) {
  const Tensor kernel = with_rank(n.adapted("kernel"), 2, "the kernel");
  expect_size(kernel, 1, n.integer("units"), "units");
  const Tensor size = mean(abs(kernel));
  const Operand threshold = n.has("threshold") ? Operand(n.number("threshold")) : size / 2;
  Tensor y =
      matmul(n.x(), n.to_compute_dtype(straight_through(where(abs(kernel) > threshold, sign(kernel), 0), kernel)));
  if (!n.has("threshold")) y = y * n.to_compute_dtype(size);
  return activate(n, n.flag("use_bias", true) ? y + n.weight("bias") : y);
}

Tensor einsum_dense(const Call& n) {
  const Tensor y = einsum(n.word("equation"), {n.x(), n.weight("kernel")});
  return activate(n, n.has("bias_axes") ? y + n.weight("bias") : y);
}

Weights einsum_weights(const Config& config) {
  return config.has("bias_axes") ? Weights{{"kernel"}, {"bias"}} : Weights{{"kernel"}};
}

Tensors embedding(const Call& n) {
  const Tensor ids = n.tensor("x");
  if (!ids) fail("it is given no ids");
  const Tensor table = n.adapted("embeddings");
  expect_size(table, 1, n.integer("output_dim"), "output_dim");
  const Tensor y = n.to_compute_dtype(look_up(n, table, to_tensor(n.graph(), ids, DType::int64)));
  return {y, n.flag("mask_zero") ? not_equal(ids, 0) : full(n.graph(), shape_of(ids), true, DType::boolean)};
}

/// In reverse, it gives each token's logit.
Tensors reversible_embedding(const Call& n) {
  if (!n.flag("reverse")) return embedding(n);
  const Tensor kernel =
      n.flag("tie_weights", true) ? reverse_axes(n.weight("embeddings")) : n.weight("reverse_embeddings");
  const DType dtype = n.has("reverse_dtype") ? parse_dtype(n.word("reverse_dtype")) : kernel.dtype();
  const Tensor logits = matmul(as(n.x(), dtype), as(kernel, dtype));
  const double cap = n.number("logit_soft_cap", 0);
  return {cap == 0 ? logits : tanh(logits / cap) * cap};
}

Weights embedding_weights(const Config& config) {
  return config.flag("tie_weights", true) ? Weights{{"embeddings"}} : Weights{{"embeddings"}, {"reverse_embeddings"}};
}

MaskFlow mask_of_ids(const Config& config, Masks) {
  return {.is_made = config.flag("mask_zero") && !config.flag("reverse")};
}

const Lowering& wrapped_layer(const Config& config) {
  const Lowering* row = find_layer(config.word("layer"));
  if (!row || !row->weights)
    unsupported("a layer of the class {} has no kernel to normalise", quote(config.word("layer")));
  return *row;
}

/// Training stores the kernel as it was last normalised.
Tensor spectral_normalization(const Call& n) {
  if (n.is_training())
    unsupported(
        "it cannot normalise its kernel in training mode; to train without that, set its attribute 'training' to "
        "false");
  return wrapped_layer(n).lower(n.part("layer"))[0];
}

Weights normalized_weights(const Config& config) {
  Weights weights = wrapped_layer(config).weights(config.part("layer"));
  for (Weight& weight : weights) weight = {"layer/" + weight.name, "layer/" + weight.group, weight.trainable};
  if (!weights.empty()) weights[0].storage = Weight::Storage::twice;
  weights.push_back({"vector_u", "", false});
  return weights;
}

Tensors masking(const Call& n) {
  const Tensor is_kept = any(not_equal(n.x(), n.number("mask_value", 0)), {-1}, keep_dims);
  return {where(is_kept, n.x(), 0), squeeze(is_kept, {-1})};
}

/// A model converts what it is given to the dtype of its input, and adds or drops a last axis of size 1 to suit.
Tensor nested_input(const Call& n) {
  Tensor x = n.tensor("x");
  if (!x) fail("it is given no tensor");
  if (const std::string_view option = n.whichever({"batch_shape", "batch_input_shape"});
      n.has(option) && x.has_rank()) {
    const Shape shape = n.integers(option);
    if (x.rank() == std::ssize(shape) + 1 && x->type().dim(-1) == 1) x = squeeze(x, {-1});
    if (x.rank() == std::ssize(shape) - 1 && shape.back() == 1) x = expand_dims(x, {-1});
  }
  return identity(n.has("dtype") ? to_tensor(n.graph(), x, dtype_of_policy(n.word("dtype"))) : x);
}

Tensors merge_steps(const Call& n) {
  if (n.x().rank() < 2) fail("expected a batch of sequences, got {}", n.x()->type());
  return {merge_axes(n.x(), 0, 2), n.mask() ? merge_axes(n.mask(), 0, 2) : Tensor()};
}

/// Undoes `merge_steps`. The input "steps" is what that was given.
Tensors split_steps(const Call& n) {
  const Tensor steps = n.operand("steps").tensor();
  if (!steps) fail("it is given no sequence");
  const auto split = [&](Tensor y) { return reshape(y, {dims_of(steps, {0, 1}), dims_between(y, 1, y.rank())}); };
  Tensor mask = n.tensor("steps_mask");
  if (n.is_keras2() && mask) mask = any(mask, axis_range(2, mask.rank()));
  return {split(n.x()), n.mask() && (n.is_keras2() || !mask) ? split(n.mask()) : mask};
}

Tensor layer_scale(const Call& n) {
  expect_size(n.weight("gamma"), 0, n.integer("projection_dim"), "projection_dim");
  return n.x() * n.weight("gamma");
}

MaskFlow mask_of_steps(const Config& config, Masks masks) {
  return hands_on_masks_of_sequences(config) ? remakes_mask(config, masks) : MaskFlow{};
}

constexpr Lowering kCoreLayers[] = {
    {"Dense", dense, "training units activation use_bias lora_rank lora_alpha", passes_mask, kernel_and_bias},
    {"EinsumDense", einsum_dense, "training equation output_shape activation bias_axes lora_rank lora_alpha", nullptr,
     einsum_weights},
    {"Embedding", embedding, "input_dim output_dim mask_zero input_length lora_rank lora_alpha", mask_of_ids,
     embedding_weights, nullptr, Operands::from(1)},
    {"ReversibleEmbedding", reversible_embedding,
     "reverse input_dim output_dim mask_zero tie_weights reverse_dtype logit_soft_cap lora_rank lora_alpha",
     mask_of_ids, embedding_weights},
    {"TernaryDense", ternary_dense, "units threshold activation use_bias", passes_mask, kernel_and_bias},
    {"SpectralNormalization", spectral_normalization, "training layer power_iterations", nullptr, normalized_weights},
    {"AddLoss AddMetric", unchanged, "unconditional aggregation metric_name"},
    {"Masking", masking, "mask_value", [](const Config&, Masks) { return MaskFlow{.is_made = true}; }},
    {"Identity", unchanged, "",
     [](const Config& config, Masks masks) { return config.is_keras2() ? MaskFlow{} : returns_input(config, masks); }},
    {"NestedInput", nested_input, "batch_shape sparse ragged optional", returns_input},
    {"MaskInTraining", [](const Call& n) { return n.is_training() ? identity(n.x()) : ones_like(n.x()); }},
    {"MergeSteps", merge_steps, "", remakes_mask},
    {"TimeDistributed", split_steps, "steps", mask_of_steps, nullptr, nullptr, {0}},

    // Of ConvNeXt and Inception-ResNet.
    {"LayerScale", layer_scale, "init_values projection_dim", nullptr,
     [](const Config&) { return Weights{{"gamma"}}; }},
    {"CustomScaleLayer", [](const Call& n) { return n.x(0) + n.x(1) * n.number("scale"); }, "scale"},
};

}  // namespace

Lowerings core_layers() { return kCoreLayers; }

}  // namespace regraft::keras
