#include "formats/onnx/lower/table.h"
#include "formats/onnx/pytorch.h"
#include "nn/all.h"
#include "ops/training.h"

namespace regraft::onnx {
namespace {

using namespace ops;

/// Inputs 1 and 2 are the scale and the bias.
Norm norm_along(const OnnxNode& n, Axes axes) {
  return {std::move(axes), n.attr("epsilon", 1e-5f), n.input(1), n.input(2)};
}

/// Statistics are gathered in float32 unless the node asks for more.
Tensor stashed(const OnnxNode& n) {
  return n.dtype("stash_type", DType::float32) == DType::float64 ? as(n.input(0), DType::float64) : n.input(0);
}

Norm trailing_norm(const OnnxNode& n, Tensor bias) {
  const int rank = n.input(0).rank();
  return {axis_range(wrap_axis(n.attr("axis", -1), rank), rank), n.attr("epsilon", 1e-5f), n.input(1), bias};
}

Tensors batch_normalization(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const double momentum = n.attr("momentum", 0.9f);
  // Before opset 14 the outputs tell the mode, whatever `is_test` says.
  n.ignore("is_test");
  const bool training = (n.opset() < 14 ? n.output_count() > 1 : n.flag("training_mode")) || n.training();
  // Otherwise there is a parameter for each element of a sample.
  const Norm norm = norm_along(n, n.flag("spatial", true) && x.rank() > 1 ? Axes{1} : axis_range(1, x.rank()));
  if (!training || is_frozen_norm(n.lowerer(), {norm.scale, norm.offset}, n.input(3))) {
    const Tensor y = batch_norm_inference(x, norm, n.input(3), n.input(4));
    if (!training) return {y};
    return {y, identity(n.input(3)), identity(n.input(4)), cast(n.input(3), x.dtype()), cast(n.input(4), x.dtype())};
  }
  const BatchNormed batch = batch_norm_training(x, norm);
  if (n.training()) {
    if (!n.has("momentum")) {
      n.lowerer().note(text("{} does not hold the momentum of its batch normalisation, so that is ONNX's default, 0.9",
                            n.source().dialect->file()));
    }
    move_statistic(n.input(3), batch.mean, momentum);
    move_statistic(n.input(4), is_from_pytorch(n.source()) ? batch.unbiased_variance : batch.variance, momentum);
  }
  const auto updated = [&](Tensor old, Tensor value) {
    return as(old * momentum + value * (1 - momentum), old.dtype());
  };
  return {batch.y, updated(n.input(3), batch.mean), updated(n.input(4), batch.variance), as(batch.mean, x.dtype()),
          as(batch.variance, x.dtype())};
}

Tensor instance_normalization(const OnnxNode& n) { return instance_norm(n.input(0), norm_along(n, {1})); }

Tensor group_normalization(const OnnxNode& n) {
  const auto groups = n.attr<int64_t>("num_groups");
  if (groups < 1) fail("expected at least 1 group, got {}", groups);
  Norm norm = norm_along(n, {1});
  // The scale and the bias are for each group in opset 18, and for each channel in 21.
  for (Tensor* values : {&norm.scale, &norm.offset}) {
    if (n.opset() < 21) *values = repeat_each(*values, truncate_divide(dim_of(n.input(0), 1), groups), 0);
  }
  return as(group_norm(stashed(n), groups, norm), n.input(0).dtype());
}

Tensors layer_normalization(const OnnxNode& n) {
  const Tensor x = stashed(n);
  const Norm norm = trailing_norm(n, n.optional_input(2));
  const Tensor y = as(layer_norm(x, norm), n.input(0).dtype());
  if (n.output_count() == 1) return {y};
  const DType stash = n.dtype("stash_type", DType::float32);
  return {y, as(mean(widened(x), norm.axes, keep_dims), stash), as(inverse_deviation(x, norm), stash)};
}

Tensor rms_normalization(const OnnxNode& n) { return rms_norm(stashed(n), trailing_norm(n, {})); }

Tensor mean_variance_normalization(const OnnxNode& n) {
  const Tensor x = widened(n.input(0));
  const Axes axes = n.has("axes") ? n.integers("axes") : Axes{0, 2, 3};
  return as((x - mean(x, axes, keep_dims)) / (sqrt(var(x, axes, keep_dims)) + n.attr("epsilon", 1e-9f)),
            n.input(0).dtype());
}

Tensor lp_normalization(const OnnxNode& n) {
  const Tensor x = widened(n.input(0));
  const Axes axis{n.attr("axis", -1)};
  const int64_t p = n.attr("p", 2);
  if (p != 1 && p != 2) fail("the attribute 'p' must be 1 or 2, but is {}", p);
  const Tensor length = p == 1 ? sum(abs(x), axis, keep_dims) : norm(x, axis, keep_dims);
  return as(x / where(equal(length, 0), 1, length), n.input(0).dtype());
}

Tensor local_response_normalization(const OnnxNode& n) {
  return local_response_norm(n.input(0), 1, n.attr<int64_t>("size"), n.attr("bias", 1.0f), n.attr("alpha", 1e-4f),
                             n.attr("beta", 0.75f));
}

constexpr Lowering kNormalizations[] = {
    {"BatchNormalization", 1, batch_normalization, kAllInputs, {1, 2}, "_c~,c,c,c,c"},
    {"InstanceNormalization", 1, instance_normalization, kAllInputs, {1, 2}, "_c~,c,c"},
    {"GroupNormalization", 18, group_normalization, kAllInputs, {1, 2}},
    // Before opset 17 it is an op of onnxruntime's, in the standard domain and with the same meaning.
    {"LayerNormalization", 1, layer_normalization, kAllInputs, {1, 2}, "*,^,^"},
    {"RMSNormalization", 23, rms_normalization, kAllInputs, {1}, "*,^"},
    {"SimplifiedLayerNormalization", 1, rms_normalization, kAllInputs, {1}},  // onnxruntime's name for the same.
    {"MeanVarianceNormalization", 9, mean_variance_normalization},
    {"LpNormalization", 1, lp_normalization},
    {"LRN", 1, local_response_normalization},
};

}  // namespace

Lowerings normalization_lowerings() { return kNormalizations; }

}  // namespace regraft::onnx
