#pragma once

#include "ops/builder.h"

// Composite activations and normalisations. They stay whole until a back end or a writer decomposes them.
namespace regraft::ops {

extern const OpDef softmax_op, log_softmax_op;  // With OnAxis.
extern const OpDef softplus_op, gelu_op, standardize_op;

struct Gelu {
  bool approximate;
  bool operator==(const Gelu&) const = default;
  Attributes describe() const { return {{"approximate", approximate}}; }
};

struct Standardize {
  Axes axes;
  double epsilon;
  bool operator==(const Standardize&) const = default;
  Attributes describe() const { return {{"axes", axes}, {"epsilon", epsilon}}; }
};

/// (x - mean) / sqrt(variance + epsilon) over `axes`: the heart of layer, instance, group and batch normalisation.
Tensor standardize(Tensor x, const Axes& axes, double epsilon);

}  // namespace regraft::ops
