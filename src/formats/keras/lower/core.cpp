// Dense layers, embeddings, masking, and the parts of wrappers and of keras.applications.
#include "formats/keras/lower/common.h"

namespace regraft::keras {
namespace {

using namespace ops;

Tensor dense(const Call& n) {
  const Tensor kernel = with_rank(n.weight("kernel"), 2, "the kernel");
  expect_size(kernel, 1, n.integer("units"), "units");
  const Tensor y = matmul(n.x(), kernel);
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
  const Tensor table = n.stored("embeddings");
  expect_size(table, 1, n.integer("output_dim"), "output_dim");
  const Tensor y = n.to_compute_dtype(look_up(n, table, to_tensor(n.graph(), ids, DType::int64)));
  return {y, n.flag("mask_zero") ? not_equal(ids, 0) : full(n.graph(), shape_of(ids), true, DType::boolean)};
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
    {"Embedding", embedding, "input_dim output_dim mask_zero input_length lora_rank lora_alpha",
     [](const Config& config, Masks) { return MaskFlow{.is_made = config.flag("mask_zero")}; },
     [](const Config&) { return Weights{{"embeddings"}}; }, nullptr, Operands::from(1)},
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
