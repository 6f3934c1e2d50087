// Batch normalisation and local response normalisation.
#include "formats/tf/lower/common.h"
#include "formats/tf/lower/derivatives.h"

namespace regraft::tf {
namespace {

using namespace ops;

/// What the forward and the backward op share. They compute in the dtype of their statistics.
class BatchNorm {
 public:
  BatchNorm(const TfNode& n, Tensor x, Tensor scale)
      : training(n.attr("is_training", true)),
        epsilon(n.attr("epsilon", 1e-4)),
        x(to_tensor(n.graph(), x, scale.dtype())),
        channel_axis_(wrap_axis(has_channels_first(n) ? 1 : -1, x.rank())) {
    axes.erase(axes.begin() + channel_axis_);
  }

  Tensor per_channel(Tensor vector) const {
    const Tensor aligned = align_with_axis(vector, channel_axis_, x.rank());
    merge_dims(vector->type().dim(0), x->type().dim(channel_axis_), "the numbers of statistics and of channels");
    return aligned;
  }

  Tensor inverse_deviation(Tensor variance) const { return 1 / sqrt(variance + epsilon); }

  bool training;
  double epsilon;
  Tensor x;
  /// All but the channels.
  Axes axes = axis_range(0, x.rank());

 private:
  int channel_axis_;
};

/// The inputs are x, scale, offset, mean and variance.
Tensors fused_batch_norm(const TfNode& n) {
  const Tensor scale = n.input(1);
  const Tensor offset = n.input(2);
  const BatchNorm norm(n, n.input(0), scale);
  Tensors outputs;
  if (norm.training) {
    const Tensor y = standardize(norm.x, norm.axes, norm.epsilon) * norm.per_channel(scale) + norm.per_channel(offset);
    const Tensor batch_mean = mean(norm.x, norm.axes);
    const Tensor batch_variance = var(norm.x, norm.axes);
    const double factor = n.attr("exponential_avg_factor", 1.0);
    // With a factor of 1 the old statistics may be empty.
    const auto updated = [&](Tensor old, Tensor batch) {
      return factor == 1 ? batch : (1 - factor) * old + factor * batch;
    };
    const Tensor count = cast(count_over(norm.x, norm.axes), scale.dtype());
    const Tensor unbiased = batch_variance * (count / maximum(count - 1, 1));
    outputs = {y, updated(n.input(3), batch_mean), updated(n.input(4), unbiased), identity(batch_mean), batch_variance};
  } else {
    const Tensor slope = scale * norm.inverse_deviation(n.input(4));
    const Tensor y = norm.x * norm.per_channel(slope) + norm.per_channel(offset - n.input(3) * slope);
    outputs = {y, identity(n.input(3)), identity(n.input(4)), identity(n.input(3)), identity(n.input(4))};
  }
  outputs[0] = to_tensor(n.graph(), outputs[0], n.input(0).dtype());
  if (n.op().ends_with("V3")) outputs.push_back(to_tensor(n.graph(), 0, scale.dtype()));
  return outputs;
}

/// The inputs are the gradient, x, scale, mean and variance. In training the last two are scratch space, whose meaning
/// depends on the device, so they are found from x again.
Tensors fused_batch_norm_grad(const TfNode& n) {
  const Tensor scale = n.input(2);
  const BatchNorm norm(n, n.input(1), scale);
  const Tensor grad = to_tensor(n.graph(), n.input(0), scale.dtype());
  const Tensor inverse_deviation = norm.inverse_deviation(norm.training ? var(norm.x, norm.axes) : n.input(4));
  const Tensor centre = norm.training ? mean(norm.x, norm.axes) : n.input(3);
  const Tensor standardized = (norm.x - norm.per_channel(centre)) * norm.per_channel(inverse_deviation);

  const Tensor scaled = grad * norm.per_channel(scale);
  const Tensor x_grad =
      norm.training ? pull_back(norm.x, scaled, [&](Tensor x) { return standardize(x, norm.axes, norm.epsilon); })
                    : scaled * norm.per_channel(inverse_deviation);
  const auto nothing = [&] { return full(n.graph(), {0}, 0, scale.dtype()); };
  return {to_tensor(n.graph(), x_grad, n.input(0).dtype()), sum(grad * standardized, norm.axes), sum(grad, norm.axes),
          nothing(), nothing()};
}

/// The op of the first Inception models. Its inputs are x, mean, variance, offset and scale.
Tensor global_batch_norm(const TfNode& n) {
  Tensor slope = 1 / sqrt(n.input(2) + n.attr<double>("variance_epsilon"));
  if (n.attr<bool>("scale_after_normalization")) slope = slope * n.input(4);
  return n.input(0) * slope + (n.input(3) - n.input(1) * slope);
}

/// Unlike in ONNX, alpha multiplies the sum over the window and not its mean.
Tensor normalize_response(const TfNode& n, Tensor x) {
  const int64_t radius = n.attr("depth_radius", 5);
  if (radius < 0 || radius > INT16_MAX) fail("the radius {} is out of range", radius);
  const int64_t width = 2 * radius + 1;
  const Pooling across_channels{{width}, {.before = {radius}, .after = {radius}}, true};
  const Tensor pixels = expand_dims(flatten_2d(square(x), -1), {1});
  const Tensor mean_square = reshape(pool_average(pixels, across_channels), shape_of(x));
  const double scale = n.attr("alpha", 1.0) * static_cast<double>(width);
  return x * power(n.attr("bias", 1.0) + scale * mean_square, -n.attr("beta", 0.5));
}

Tensor lrn(const TfNode& n) { return normalize_response(n, n.input(0)); }

Tensor lrn_grad(const TfNode& n) {
  return pull_back(n.input(1), n.input(0), [&](Tensor x) { return normalize_response(n, x); });
}

constexpr std::string_view kForward = "y batch_mean batch_variance reserve_space_1 reserve_space_2";
constexpr std::string_view kBackward = "x_backprop scale_backprop offset_backprop reserve_space_3 reserve_space_4";

constexpr Lowering kNormalizations[] = {
    {"FusedBatchNorm", fused_batch_norm, Operands::all(), kForward},
    {"FusedBatchNormV2", fused_batch_norm, Operands::all(), kForward},
    {"FusedBatchNormV3", fused_batch_norm, Operands::all(),
     "y batch_mean batch_variance reserve_space_1 reserve_space_2 reserve_space_3"},
    {"FusedBatchNormGrad", fused_batch_norm_grad, Operands::all(), kBackward},
    {"FusedBatchNormGradV2", fused_batch_norm_grad, Operands::all(), kBackward},
    {"FusedBatchNormGradV3",
     fused_batch_norm_grad,
     {0, 1, 2, 3, 4},
     "x_backprop scale_backprop offset_backprop reserve_space_4 reserve_space_5"},
    {"BatchNormWithGlobalNormalization", global_batch_norm},
    {"LRN", lrn},
    {"LRNGrad", lrn_grad, {0, 1}},
};

}  // namespace

Lowerings normalization_lowerings() { return kNormalizations; }

}  // namespace regraft::tf
