#pragma once

#include "ops/builder.h"

// Moving blocks of pixels into the batch and back, which is how TensorFlow spells a dilated convolution.
namespace regraft::ops {

/// (x, before, after). A composite, so that `batch_to_space` can find it.
extern const OpDef space_to_batch_op;

struct SpaceToBatch {
  Shape block;
  bool operator==(const SpaceToBatch&) const = default;
  Attributes describe() const { return {{"block", block}}; }
};

/// The block spans the axes that follow the batch, which are first padded by these two vectors.
Tensor space_to_batch(Tensor x, const Shape& block, Tensor before, Tensor after);
/// The vectors crop the result. If `x` convolves what `space_to_batch` gave, that is one dilated convolution instead.
Tensor batch_to_space(Tensor x, const Shape& block, Tensor before, Tensor after);

}  // namespace regraft::ops
