#include "nn/normalization.h"

#include "ops/all.h"
#include "ops/operands.h"

namespace regraft::ops {
namespace {

Tensor scale_channels(Tensor x, const Norm& norm) {
  const auto spread = [&](Tensor values) { return values ? as(along_axes(values, norm.axes, x), x.dtype()) : values; };
  return scale_and_shift(x, spread(norm.scale), spread(norm.offset));
}

Tensor standardized(Tensor x, const Axes& axes, double epsilon) {
  return as(standardize(widened(x), axes, epsilon), x.dtype());
}

}  // namespace

Tensor scale_and_shift(Tensor x, Tensor scale, Tensor offset) {
  if (scale) x = x * scale;
  return offset ? x + offset : x;
}

Tensor layer_norm(Tensor x, const Norm& norm) {
  return scale_and_shift(standardized(x, norm.axes, norm.epsilon), norm.scale, norm.offset);
}

Tensor rms_norm(Tensor x, const Norm& norm) {
  x = as(widened(x) * inverse_rms(x, norm), (norm.scale ? norm.scale : x).dtype());
  return scale_and_shift(x, norm.scale, norm.offset);
}

Tensor inverse_deviation(Tensor x, const Norm& norm) {
  return 1 / sqrt(var(widened(x), norm.axes, keep_dims) + norm.epsilon);
}

Tensor inverse_rms(Tensor x, const Norm& norm) {
  return 1 / sqrt(mean(square(widened(x)), norm.axes, keep_dims) + norm.epsilon);
}

Tensor instance_norm(Tensor x, const Norm& norm) {
  return scale_channels(standardized(x, all_but({0, norm.axes.at(0)}, x.rank()), norm.epsilon), norm);
}

Tensor group_norm(Tensor x, const Operand& groups, const Norm& norm) {
  const int axis = wrap_axis(norm.axes.at(0), x.rank());
  const Tensor size = truncate_divide(dim_of(x, axis), groups) * count_over(x, axis_range(axis + 1, x.rank()));
  const Tensor grouped = reshape(x, {dims_between(x, 0, axis), groups, size});
  return scale_channels(reshape(standardized(grouped, all_but({0, axis}, axis + 2), norm.epsilon), shape_of(x)), norm);
}

Tensor batch_norm_inference(Tensor x, const Norm& norm, Tensor mean, Tensor variance) {
  // As TensorFlow spells it, so that a saved model's norm is known for one again.
  const Tensor slope = scale_and_shift(1 / sqrt(widened(variance) + norm.epsilon), norm.scale, {});
  return scale_channels(x, {norm.axes, 0, slope, norm.offset ? norm.offset - mean * slope : -mean * slope});
}

BatchNormed batch_norm_training(Tensor x, const Norm& norm, Tensor mask) {
  const Axes others = all_but(norm.axes, x.rank());
  const Tensor wide = widened(x);
  const auto average = [&](Tensor values) {
    if (!mask) return mean(values, others, keep_dims);
    return sum(where(mask, values, 0), others, keep_dims) / (sum(cast(mask, wide.dtype()), others, keep_dims) + 1e-7);
  };
  const Tensor centre = average(wide);
  const Tensor variance = average(square(wide - centre));
  const Tensor y = mask ? (wide - centre) / sqrt(variance + norm.epsilon) : standardize(wide, others, norm.epsilon);
  const Tensor count = cast(count_over(x, others), wide.dtype());
  return {scale_channels(as(y, x.dtype()), norm), squeeze(centre, others), squeeze(variance, others),
          squeeze(variance, others) * (count / maximum(count - 1, 1))};
}

Tensor local_response_norm(Tensor x, int64_t axis, int64_t size, double bias, double alpha, double beta) {
  axis = wrap_axis(axis, x.rank());
  // The channels become the first spatial axis of a pooling, and whatever follows them the second.
  Tensor squares = expand_dims(merge_axes(square(widened(x)), 0, axis), {1});
  Pooling across{{size}, {.before = {(size - 1) / 2}, .after = {size / 2}}, true};
  if (squares.rank() > 3) {
    squares = merge_axes(squares, 3, squares.rank());
    across = {{size, 1}, {.before = {(size - 1) / 2, 0}, .after = {size / 2, 0}}, true};
  }
  return as(widened(x) * power(bias + alpha * reshape(pool_average(squares, across), shape_of(x)), -beta), x.dtype());
}

Tensor l2_normalize(Tensor x, const Axes& axes, double epsilon) {
  return x / sqrt(maximum(sum(square(x), axes, keep_dims), epsilon));
}

}  // namespace regraft::ops
