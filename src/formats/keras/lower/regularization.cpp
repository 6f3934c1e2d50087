// Layers that do nothing outside training mode.
#include <cmath>

#include "formats/keras/lower/common.h"

namespace regraft::keras {
namespace {

using namespace ops;

/// A null in `noise_shape` stands for the size of the input.
Tensor noise_shape(const Call& n) {
  if (!n.has("noise_shape")) return shape_of(n.x());
  const Shape given = n.integers("noise_shape");
  std::vector<Operand> sizes;
  for (size_t i = 0; i < given.size(); ++i)
    sizes.push_back(given[i] < 0 ? Operand(dim_of(n.x(), static_cast<int64_t>(i))) : given[i]);
  return to_vector(n.graph(), Sizes(sizes));
}

Tensor plain_dropout(const Call& n) {
  return n.is_training() ? identity(drop_out(n, n.x(), n.number("rate"), noise_shape(n))) : unchanged(n);
}

/// Drops out what lies along `axes` together.
Tensor drop_whole(const Call& n, double rate, const Axes& axes) {
  std::vector<Operand> sizes;
  for (int axis = 0; axis < n.x().rank(); ++axis) sizes.emplace_back(dim_of(n.x(), axis));
  for (const int64_t axis : axes) sizes[axis] = 1;
  return identity(drop_out(n, n.x(), rate, to_vector(n.graph(), Sizes(sizes))));
}

Tensor spatial_dropout(const Call& n) { return drop_whole(n, n.number("rate"), spatial_axes(n, n.x())); }
Tensor stochastic_depth(const Call& n) {
  return drop_whole(n, n.number("drop_path_rate"), axis_range(1, n.x().rank()));
}

Tensor noise_like(const Call& n, double deviation) {
  return random_normal(n.graph(), shape_of(n.x()), n.x().dtype()) * deviation;
}

Tensor gaussian_noise(const Call& n) {
  return n.is_training() ? n.x() + noise_like(n, n.number("stddev")) : unchanged(n);
}

Tensor gaussian_dropout(const Call& n) {
  const double rate = n.number("rate");
  return n.is_training() && rate > 0 && rate < 1 ? n.x() * (1 + noise_like(n, std::sqrt(rate / (1 - rate))))
                                                 : unchanged(n);
}

/// Drops to the limit of SELU, and restores the mean and the variance.
Tensor alpha_dropout(const Call& n) {
  constexpr double kLimit = -kSeluScale * kSeluAlpha;
  const double rate = n.number("rate");
  if (!n.is_training() || rate <= 0 || rate >= 1) return unchanged(n);
  const Tensor is_kept = random_uniform(n.graph(), noise_shape(n), DType::float32) >= rate;
  return (where(is_kept, n.x(), kLimit) - kLimit * rate) / std::sqrt((1 - rate) * (1 + rate * kLimit * kLimit));
}

MaskFlow idles_outside_training(const Config& config, Masks masks) {
  if (config.number(config.whichever({"rate", "stddev"}), 0) == 0 || !config.flag("training", true))
    return returns_input(config, masks);
  return {.passed_to = 1, .idle = config.has("training") ? MaskFlow::Idle::never : MaskFlow::Idle::outside_training};
}

constexpr Lowering kRegularizationLayers[] = {
    {"Dropout", plain_dropout, "training rate noise_shape", idles_outside_training},
    {"SpatialDropout1D SpatialDropout2D SpatialDropout3D", spatial_dropout, "training rate noise_shape data_format",
     idles_outside_training},
    {"GaussianNoise", gaussian_noise, "training stddev", idles_outside_training},
    {"GaussianDropout", gaussian_dropout, "training rate", idles_outside_training},
    {"AlphaDropout", alpha_dropout, "training rate noise_shape", idles_outside_training},
    {"ActivityRegularization", unchanged, "l1 l2", returns_input},
    // Of ConvNeXt.
    {"StochasticDepth", stochastic_depth, "training drop_path_rate"},
};

}  // namespace

Lowerings regularization_layers() { return kRegularizationLayers; }

}  // namespace regraft::keras
