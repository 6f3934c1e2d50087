#include "formats/onnx/lower/table.h"
#include "formats/onnx/pytorch.h"
#include "nn/all.h"
#include "ops/training.h"

namespace regraft::onnx {
namespace {

using namespace ops;

double epsilon(const OnnxNode& n) { return n.attr("epsilon", 1e-5f); }

/// The input in the dtype that statistics are gathered in. One that is wider already stays so.
Tensor stashed(const OnnxNode& n) {
  return as(n.input(0), promote(n.input(0).dtype(), n.dtype("stash_type", DType::float32)));
}

Axes trailing_axes(const OnnxNode& n) {
  const int rank = n.input(0).rank();
  return axis_range(wrap_axis(n.attr("axis", -1), rank), rank);
}

Tensors batch_normalization(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const double momentum = n.attr("momentum", 0.9f);
  // Before opset 14 the outputs tell the mode, whatever `is_test` says.
  n.ignore("is_test");
  const bool is_frozen = is_frozen_norm(n.lowerer(), {n.input(1), n.input(2)}, n.input(3));
  const bool training = (n.opset() < 14 ? n.output_count() > 1 : n.flag("training_mode")) || n.training();
  // Otherwise there is a parameter for each element of a sample.
  const bool spatial = n.flag("spatial", true) && x.rank() > 1;
  const auto spread = [&](Tensor parameter) { return as(spatial ? per_channel(parameter, x) : parameter, x.dtype()); };

  if (!training || is_frozen) {
    const Tensor factor = widened(n.input(1)) / sqrt(widened(n.input(4)) + epsilon(n));
    const Tensor y = x * spread(factor) + spread(n.input(2) - n.input(3) * factor);
    if (!training) return {y};
    return {y, identity(n.input(3)), identity(n.input(4)), cast(n.input(3), x.dtype()), cast(n.input(4), x.dtype())};
  }
  Axes axes = spatial ? axis_range(2, x.rank()) : Axes{};
  axes.insert(axes.begin(), 0);
  const Tensor wide = widened(x);
  const Tensor batch_mean = mean(wide, axes);
  const Tensor batch_variance = var(wide, axes);
  if (n.training()) {
    if (!n.has("momentum")) {
      n.lowerer().note(text("{} does not hold the momentum of its batch normalisation, so that is ONNX's default, 0.9",
                            n.source().dialect->file()));
    }
    // PyTorch's running variance is unbiased, and ONNX's is not.
    const Tensor count = cast(count_over(wide, axes), wide.dtype());
    const bool is_unbiased = is_from_pytorch(n.source());
    move_statistic(n.input(3), batch_mean, momentum);
    move_statistic(n.input(4), is_unbiased ? batch_variance * count / maximum(count - 1, 1) : batch_variance, momentum);
  }
  const auto updated = [&](Tensor old, Tensor batch) {
    return as(old * momentum + batch * (1 - momentum), old.dtype());
  };
  return {as(standardize(wide, axes, epsilon(n)), x.dtype()) * spread(n.input(1)) + spread(n.input(2)),
          updated(n.input(3), batch_mean), updated(n.input(4), batch_variance), as(batch_mean, x.dtype()),
          as(batch_variance, x.dtype())};
}

Tensor instance_normalization(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const Tensor standard = as(standardize(widened(x), axis_range(2, x.rank()), epsilon(n)), x.dtype());
  return standard * per_channel(n.input(1), x) + per_channel(n.input(2), x);
}

Tensor group_normalization(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const auto groups = n.attr<int64_t>("num_groups");
  if (groups < 1) fail("expected at least 1 group, got {}", groups);
  const Tensor channels = truncate_divide(dim_of(x, 1), groups);
  const Tensor grouped = reshape(stashed(n), {dim_of(x, 0), groups, channels * count_over(x, axis_range(2, x.rank()))});
  const Tensor standard = as(standardize(grouped, {2}, epsilon(n)), x.dtype());
  const auto affine = [&](Tensor y) { return y * per_channel(n.input(1), y) + per_channel(n.input(2), y); };
  // The scale and the bias are for each group in opset 18, and for each channel in 21.
  return n.opset() < 21 ? reshape(affine(standard), shape_of(x)) : affine(reshape(standard, shape_of(x)));
}

Tensors layer_normalization(const OnnxNode& n) {
  const Tensor x = stashed(n);
  const Axes axes = trailing_axes(n);
  const Tensor scaled = as(standardize(x, axes, epsilon(n)), n.input(0).dtype()) * n.input(1);
  const Tensor y = n.optional_input(2) ? scaled + n.input(2) : scaled;
  if (n.output_count() == 1) return {y};
  const DType stash = n.dtype("stash_type", DType::float32);
  return {y, as(mean(x, axes, keep_dims), stash), as(1 / sqrt(var(x, axes, keep_dims) + epsilon(n)), stash)};
}

Tensor rms_normalization(const OnnxNode& n) {
  const Tensor x = stashed(n);
  const Tensor scale = n.input(1);
  return as(x * (1 / sqrt(mean(square(x), trailing_axes(n), keep_dims) + epsilon(n))), scale.dtype()) * scale;
}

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
  const Tensor x = widened(n.input(0));
  const auto size = n.attr<int64_t>("size");
  // The channels become the first spatial axis of a pooling.
  const Tensor squares = expand_dims(merge_axes(square(x), 2, x.rank()), {1});
  const Pooling across{{size, 1}, {.before = {(size - 1) / 2, 0}, .after = {size / 2, 0}}, true};
  const Tensor energy = reshape(pool_average(squares, across), shape_of(x));
  return as(x * power(n.attr("bias", 1.0f) + n.attr("alpha", 1e-4f) * energy, -n.attr("beta", 0.75f)),
            n.input(0).dtype());
}

constexpr Operands kAll = Operands::all();

constexpr Lowering kNormalizations[] = {
    {"BatchNormalization", 1, batch_normalization, kAll, {1, 2}},
    {"InstanceNormalization", 1, instance_normalization, kAll, {1, 2}},
    {"GroupNormalization", 18, group_normalization, kAll, {1, 2}},
    // Before opset 17 it is an op of onnxruntime's, in the standard domain and with the same meaning.
    {"LayerNormalization", 1, layer_normalization, kAll, {1, 2}},
    {"RMSNormalization", 23, rms_normalization, kAll, {1}},
    {"SimplifiedLayerNormalization", 1, rms_normalization, kAll, {1}},  // onnxruntime's name for the same.
    {"MeanVarianceNormalization", 9, mean_variance_normalization},
    {"LpNormalization", 1, lp_normalization},
    {"LRN", 1, local_response_normalization},
};

}  // namespace

Lowerings normalization_lowerings() { return kNormalizations; }

}  // namespace regraft::onnx
