#pragma once

#include "ops/builder.h"

// Normalisations. Statistics are gathered in float32 at least.
namespace regraft::ops {

/// `x * scale + offset`. Either may be null.
Tensor scale_and_shift(Tensor x, Tensor scale, Tensor offset);
inline Tensor add_bias(Tensor x, Tensor bias) { return scale_and_shift(x, {}, bias); }

struct Norm {
  /// Those that the scale and the offset extend along.
  Axes axes;
  double epsilon;
  Tensor scale = {};
  Tensor offset = {};
};

// These work over the axes, and their scale and offset broadcast as they are.
Tensor layer_norm(Tensor x, const Norm& norm);
Tensor rms_norm(Tensor x, const Norm& norm);
/// The factors that those two multiply by, with the axes kept.
Tensor inverse_deviation(Tensor x, const Norm& norm);
Tensor inverse_rms(Tensor x, const Norm& norm);

// For these the axes are the channels, and each parameter has a value for each channel.
Tensor instance_norm(Tensor x, const Norm& norm);
Tensor group_norm(Tensor x, const Operand& groups, const Norm& norm);
Tensor batch_norm_inference(Tensor x, const Norm& norm, Tensor mean, Tensor variance);

struct BatchNormed {
  Tensor y;
  Tensor mean;
  Tensor variance;
  Tensor unbiased_variance;
};

/// By the batch's statistics. With a `mask`, in the shape of `x`, they are those of the elements where it holds.
BatchNormed batch_norm_training(Tensor x, const Norm& norm, Tensor mask = {});

/// `x / (bias + alpha * the mean square of size neighbours along the axis) ^ beta`.
Tensor local_response_norm(Tensor x, int64_t axis, int64_t size, double bias, double alpha, double beta);
/// Divides by the Euclidean norm, or by the root of `epsilon` if that is more.
Tensor l2_normalize(Tensor x, const Axes& axes, double epsilon);

}  // namespace regraft::ops
