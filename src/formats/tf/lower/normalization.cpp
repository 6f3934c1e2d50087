// Batch normalisation and local response normalisation.
#include "formats/tf/lower/common.h"
#include "formats/tf/lower/derivatives.h"

namespace regraft::tf {
namespace {

using namespace ops;

/// The fused ops compute in the dtype of their statistics.
Norm fused_norm(const TfNode& n, Tensor scale, Tensor offset) {
  return {{channel_axis(n)}, n.attr("epsilon", 1e-4), scale, offset};
}

/// The inputs are x, scale, offset, mean and variance.
Tensors fused_batch_norm(const TfNode& n) {
  const Norm norm = fused_norm(n, n.input(1), n.input(2));
  const Tensor x = as(n.input(0), norm.scale.dtype());
  Tensors outputs;
  if (n.attr("is_training", true)) {
    const BatchNormed batch = batch_norm_training(x, norm);
    const double factor = n.attr("exponential_avg_factor", 1.0);
    // With a factor of 1 the old statistics may be empty.
    const auto updated = [&](Tensor old, Tensor value) {
      return factor == 1 ? value : (1 - factor) * old + factor * value;
    };
    outputs = {batch.y, updated(n.input(3), batch.mean), updated(n.input(4), batch.unbiased_variance),
               identity(batch.mean), batch.variance};
  } else {
    outputs = {batch_norm_inference(x, norm, n.input(3), n.input(4))};
    for (const int statistic : {3, 4, 3, 4}) outputs.push_back(identity(n.input(statistic)));
  }
  outputs[0] = as(outputs[0], n.input(0).dtype());
  if (n.op().ends_with("V3")) outputs.push_back(to_tensor(n.graph(), 0, x.dtype()));
  return outputs;
}

/// The inputs are the gradient, x, scale, mean and variance. In training the last two are scratch space, whose meaning
/// depends on the device, so they are found from x again.
Tensors fused_batch_norm_grad(const TfNode& n) {
  const Tensor scale = n.input(2);
  const Tensor x = as(n.input(1), scale.dtype());
  const Tensor grad = as(n.input(0), scale.dtype());
  const auto forward = [&](Tensor input, Tensor factor) {
    const Norm norm = fused_norm(n, factor, {});
    return n.attr("is_training", true) ? batch_norm_training(input, norm).y
                                       : batch_norm_inference(input, norm, n.input(3), n.input(4));
  };
  const Axes others = all_but({channel_axis(n)}, x.rank());
  const auto nothing = [&] { return full(n.graph(), {0}, 0, scale.dtype()); };
  return {as(pull_back(x, grad, [&](Tensor input) { return forward(input, scale); }), n.input(0).dtype()),
          sum(grad * forward(x, {}), others), sum(grad, others), nothing(), nothing()};
}

/// The op of the first Inception models. Its inputs are x, mean, variance, offset and scale.
Tensor global_batch_norm(const TfNode& n) {
  const Tensor scale = n.attr<bool>("scale_after_normalization") ? n.input(4) : Tensor();
  return batch_norm_inference(n.input(0), {{-1}, n.attr<double>("variance_epsilon"), scale, n.input(3)}, n.input(1),
                              n.input(2));
}

/// Unlike in ONNX, alpha multiplies the sum over the window and not its mean.
Tensor normalize_response(const TfNode& n, Tensor x) {
  const int64_t radius = n.attr("depth_radius", 5);
  if (radius < 0 || radius > INT16_MAX) fail("the radius {} is out of range", radius);
  const int64_t size = 2 * radius + 1;
  return local_response_norm(x, -1, size, n.attr("bias", 1.0), n.attr("alpha", 1.0) * static_cast<double>(size),
                             n.attr("beta", 0.5));
}

Tensor lrn(const TfNode& n) { return normalize_response(n, n.input(0)); }

Tensor lrn_grad(const TfNode& n) {
  return pull_back(n.input(1), n.input(0), [&](Tensor x) { return normalize_response(n, x); });
}

constexpr std::string_view kForward = "y batch_mean batch_variance reserve_space_1 reserve_space_2";
constexpr std::string_view kBackward = "x_backprop scale_backprop offset_backprop reserve_space_3 reserve_space_4";

constexpr Lowering kNormalizations[] = {
    {"FusedBatchNorm FusedBatchNormV2", fused_batch_norm, kAllInputs, kForward, ",c,c"},
    {"FusedBatchNormV3", fused_batch_norm, kAllInputs,
     "y batch_mean batch_variance reserve_space_1 reserve_space_2 reserve_space_3", ",c,c"},
    {"FusedBatchNormGrad FusedBatchNormGradV2", fused_batch_norm_grad, kAllInputs, kBackward},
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
