// Normalisation. These layers compute in float32 at least, whatever their dtype policy.
#include <algorithm>
#include <cmath>

#include "formats/keras/lower/common.h"
#include "ops/training.h"

namespace regraft::keras {
namespace {

using namespace ops;

Tensor widened(Tensor x) { return to_tensor(graph_of(x), x, promote(x.dtype(), DType::float32)); }
Axes axes_of(const Call& n) { return normalize_axes(n.integers("axis", Shape{-1}), n.x().rank()); }

Axes all_but(const Axes& axes, int rank) {
  Axes others = axis_range(0, rank);
  std::erase_if(others, [&](int64_t axis) { return std::ranges::count(axes, axis) > 0; });
  return others;
}

/// Applies gamma and beta, where the layer has them, and goes back to its dtype.
Tensor scale_and_shift(const Call& n, Tensor y) {
  if (const Tensor gamma = n.stored("gamma")) y = y * along_axes(gamma, axes_of(n), y);
  if (const Tensor beta = n.stored("beta")) y = y + along_axes(beta, axes_of(n), y);
  return n.to_compute_dtype(y);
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
  const int64_t steps = constant_integers(dim_of(batches, 0), "the number of steps")[0];
  const Tensor shares = power(momentum, cast(steps - 1 - iota(dim_of(batches, 0)), batches.dtype()));
  move_statistic(running, matmul(shares / sum(shares), flatten_2d(batches, 1)), std::pow(momentum, steps));
}

Tensor normalize_by_batch(const Call& n, Tensor x) {
  for (const char* option : {"renorm", "virtual_batch_size", "adjustment"}) {
    if (n.flag(option)) unsupported("the option {} is not supported in training mode", quote(option));
  }
  Axes others = all_but(axes_of(n), x.rank());
  const double epsilon = n.number("epsilon", 1e-3);
  Tensor mask = n.mask() && !is_fused(n) ? broadcast_to(expand_dims(n.mask(), {-1}), shape_of(x)) : Tensor();
  // The TimeDistributed of Keras 3 calls the layer once for each step. They get an axis of their own, the first.
  const Tensor sequence = n.tensor("sequence");
  if (sequence) {
    const auto by_step = [&](Tensor y) {
      return swapaxes(reshape(y, {dim_of(sequence, 0), -1, dims_between(y, 1, y.rank())}), 0, 1);
    };
    x = by_step(x);
    if (mask) mask = by_step(mask);
    for (int64_t& axis : others) ++axis;
  }
  const auto average = [&](Tensor values) {
    if (!mask) return mean(values, others, keep_dims);
    return sum(where(mask, values, 0), others, keep_dims) / (sum(cast(mask, x.dtype()), others, keep_dims) + 1e-7);
  };
  const Tensor centre = average(x);
  const Tensor variance = average(square(x - centre));
  if (n.is_run_training()) {
    const Tensor count = cast(count_over(x, others), x.dtype());
    const auto move = [&](Tensor running, Tensor batch) {
      const double momentum = std::pow(n.number("momentum", 0.99), n.number("runs", 1));
      sequence ? move_for_each_step(running, batch, momentum) : move_statistic(running, batch, momentum);
    };
    move(n.stored("moving_mean"), centre);
    move(n.stored("moving_variance"), is_fused(n) ? variance * (count / maximum(count - 1, 1)) : variance);
  }
  const Tensor y = mask ? (x - centre) / sqrt(variance + epsilon) : standardize(x, others, epsilon);
  return sequence ? merge_axes(swapaxes(y, 0, 1), 0, 2) : y;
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
    return scale_and_shift(n, normalize_by_batch(n, x));
  Tensor slope = 1 / sqrt(widened(n.stored("moving_variance")) + n.number("epsilon", 1e-3));
  if (n.stored("gamma")) slope = slope * n.stored("gamma");
  const Tensor shift = n.stored("moving_mean") * slope;
  const Tensor offset = n.stored("beta") ? n.stored("beta") - shift : -shift;
  return n.to_compute_dtype(x * along_axes(slope, axes_of(n), x) + along_axes(offset, axes_of(n), x));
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
  const double epsilon = n.number("epsilon", 1e-3);
  if (n.flag("rms_scaling")) return scale_and_shift(n, x / sqrt(var(x, axes_of(n), keep_dims) + epsilon));
  return scale_and_shift(n, standardize(x, axes_of(n), epsilon));
}

Tensor group_normalization(const Call& n) {
  if (n.mask() && n.is_keras2()) unsupported("a mask is not supported");
  const Tensor x = widened(n.x());
  const int axis = wrap_axis(n.integer("axis", -1), x.rank());
  const Operand groups = n.integer("groups") == -1 ? Operand(dim_of(x, axis)) : n.integer("groups");
  const Tensor grouped = reshape(x, {dims_between(x, 0, axis), groups, truncate_divide(dim_of(x, axis), groups),
                                     dims_between(x, axis + 1, x.rank())});
  const Tensor y = standardize(grouped, all_but({0, axis}, grouped.rank()), n.number("epsilon", 1e-3));
  return scale_and_shift(n, reshape(y, shape_of(x)));
}

Tensor rms_normalization(const Call& n) {
  const Tensor x = widened(n.x());
  const Tensor y = x / sqrt(mean(square(x), axes_of(n), keep_dims) + n.number("epsilon", 1e-6));
  return n.to_compute_dtype(y * n.stored("scale"));
}

Tensor unit_normalization(const Call& n) {
  return n.to_compute_dtype(l2_normalize(widened(n.x()), axes_of(n), n.is_keras2() ? 1e-12 : 1e-24));
}

constexpr Lowering kLayers[] = {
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

Lowerings normalization_layers() { return kLayers; }

}  // namespace regraft::keras
