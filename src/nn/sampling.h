#pragma once

#include "ops/builder.h"

// Resampling at computed positions, as in spatial transformers.
namespace regraft::ops {

/// (x, grid). A composite, differentiable in both.
extern const OpDef grid_sample_op;

/// What lies outside the image.
enum class Outside : uint8_t { zeros, edge, reflection };

struct GridSampling {
  Interpolation method = Interpolation::linear;
  Outside outside = Outside::zeros;
  /// Whether -1 and 1 are the centres of the corner pixels, and not their outer edges.
  bool align_corners = false;
  bool operator==(const GridSampling&) const = default;
  Attributes describe() const;
};

/// As PyTorch's, with any number of spatial axes. `x` is [batch, channels, spatial...]. `grid` is [batch, output
/// spatial..., coordinates], with coordinates from -1 to 1 and that of the last axis first.
Tensor grid_sample(Tensor x, Tensor grid, const GridSampling& how);

}  // namespace regraft::ops
