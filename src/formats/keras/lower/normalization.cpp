// Normalisation. These layers compute in float32 at least, whatever their dtype policy.
#include <algorithm>
#include <cmath>

#include "formats/keras/lower/common.h"
#include "ops/training.h"

namespace regraft::keras {
namespace {

using namespace ops;

Axes axes_of(const Call& n) { return normalize_axes(n.integers("axis", Shape{-1}), n.x().rank()); }

Norm norm_of(const Call& n) { return {axes_of(n), n.number("epsilon", 1e-3), n.stored("gamma"), n.stored("beta")}; }

Tensor apply_gamma_and_beta(const Call& n, Tensor y) {
  return scale_and_shift(y, along_axes(n.stored("gamma"), axes_of(n), y), along_axes(n.stored("beta"), axes_of(n), y));
}

Weights gamma_and_beta(const Config& config) {
  const bool only_scales = config.flag("rms_scaling");
  Weights weights;
  if (config.flag("scale", true) || only_scales) weights.push_back({"gamma"});
  if (config.flag("center", true) && !only_scales) weights.push_back({"beta"});
  return weights;
}

/// Keras 2 hands images and volumes to TensorFlow's fused op, which ignores a mask and gives an unbiased variance.
bool is_fused(const Call& n) {
  const int rank = n.x().rank();
  const Axes axes = axes_of(n);
  return n.is_keras2() && (rank == 4 || rank == 5) && (axes == Axes{1} || axes == Axes{rank - 1}) &&
         n.x().dtype() != DType::float64 && n.flag("fused", true) && !n.flag("synchronized");
}

/// As one `move_statistic` for each row of `batches`, in order.
void move_for_each_step(Tensor running, Tensor batches, double momentum) {
  const int64_t steps = constant_integer(dim_of(batches, 0), "the number of steps");
  const Tensor shares = power(momentum, cast(steps - 1 - iota(dim_of(batches, 0)), batches.dtype()));
  move_statistic(running, matmul(shares / sum(shares), flatten_2d(batches, 1)), std::pow(momentum, steps));
}

Tensor normalize_by_batch(const Call& n, Tensor x) {
  for (const char* option : {"renorm", "virtual_batch_size", "adjustment"}) {
    if (n.flag(option)) unsupported("the option {} is not supported in training mode", quote(option));
  }
  Norm norm{axes_of(n), norm_of(n).epsilon};
  Tensor mask = n.mask() && !is_fused(n) ? broadcast_to(expand_dims(n.mask(), {-1}), shape_of(x)) : Tensor();
  // The TimeDistributed of Keras 3 calls the layer once for each step. They get an axis of their own, the first.
  const Tensor sequence = n.tensor("sequence");
  if (sequence) {
    const auto by_step = [&](Tensor y) {
      return swapaxes(reshape(y, {dim_of(sequence, 0), -1, dims_between(y, 1, y.rank())}), 0, 1);
    };
    x = by_step(x);
    if (mask) mask = by_step(mask);
    for (int64_t& axis : norm.axes) ++axis;
    norm.axes.push_back(0);
  }
  const BatchNormed batch = batch_norm_training(x, norm, mask);
  if (n.is_run_training()) {
    const double momentum = std::pow(n.number("momentum", 0.99), n.number("runs", 1));
    const auto move = sequence ? move_for_each_step : move_statistic;
    move(n.stored("moving_mean"), batch.mean, momentum);
    move(n.stored("moving_variance"), is_fused(n) ? batch.unbiased_variance : batch.variance, momentum);
  }
  return apply_gamma_and_beta(n, sequence ? merge_axes(swapaxes(batch.y, 0, 1), 0, 2) : batch.y);
}

/// By the run. A call that the model fixed in training mode uses the batch's statistics even where nothing is trained.
bool is_frozen(const Call& n) {
  return n.is_run_training() &&
         is_frozen_norm(n.lowerer(), {n.stored("gamma"), n.stored("beta")}, n.stored("moving_mean"));
}

/// A frozen layer keeps to its stored statistics, in training mode too.
Tensor batch_normalization(const Call& n) {
  const Tensor x = widened(n.x());
  if (n.is_training() && n.flag("trainable", true) && !is_frozen(n))
    return n.to_compute_dtype(normalize_by_batch(n, x));
  return n.to_compute_dtype(batch_norm_inference(x, norm_of(n), n.stored("moving_mean"), n.stored("moving_variance")));
}

Weights batch_weights(const Config& config) {
  Weights weights = gamma_and_beta(config);
  const auto statistics = "moving_mean moving_variance moving_stddev renorm_mean renorm_stddev";
  for (const std::string_view name : split_words(statistics)) weights.push_back({std::string(name), "", false});
  if (!config.flag("renorm")) weights.resize(weights.size() - 3);
  return weights;
}

Tensor layer_normalization(const Call& n) {
  const Tensor x = widened(n.x());
  const Norm norm{axes_of(n), norm_of(n).epsilon};
  return n.to_compute_dtype(
      apply_gamma_and_beta(n, n.flag("rms_scaling") ? x * inverse_deviation(x, norm) : layer_norm(x, norm)));
}

Tensor group_normalization(const Call& n) {
  if (n.mask() && n.is_keras2()) unsupported("a mask is not supported");
  const Tensor x = widened(n.x());
  const Operand groups = n.integer("groups") == -1 ? Operand(dim_of(x, n.integer("axis", -1))) : n.integer("groups");
  return n.to_compute_dtype(group_norm(x, groups, norm_of(n)));
}

Tensor rms_normalization(const Call& n) {
  return n.to_compute_dtype(rms_norm(n.x(), {axes_of(n), n.number("epsilon", 1e-6), widened(n.stored("scale"))}));
}

Tensor unit_normalization(const Call& n) {
  return n.to_compute_dtype(l2_normalize(widened(n.x()), axes_of(n), n.is_keras2() ? 1e-12 : 1e-24));
}

constexpr Lowering kNormalizationLayers[] = {
    {"BatchNormalization", batch_normalization,
     "training mask axis momentum epsilon center scale synchronized fused renorm renorm_clipping renorm_momentum "
     "virtual_batch_size adjustment",
     reads_and_passes_mask, batch_weights},
    {"LayerNormalization", layer_normalization, "axis epsilon center scale rms_scaling", passes_mask, gamma_and_beta},
    {"GroupNormalization", group_normalization, "mask groups axis epsilon center scale", reads_and_passes_mask,
     gamma_and_beta},
    {"RMSNormalization", rms_normalization, "axis epsilon", nullptr, [](const Config&) { return Weights{{"scale"}}; }},
    {"UnitNormalization", unit_normalization, "axis", passes_mask},
};

}  // namespace

Lowerings normalization_layers() { return kNormalizationLayers; }

}  // namespace regraft::keras
