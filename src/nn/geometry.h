#pragma once

#include "ops/builder.h"
#include "ops/window.h"

namespace regraft::ops {

/// A Window laid over one image, with its padding worked out. Each tensor has an entry for each spatial axis, and is a
/// constant wherever the sizes allow.
struct Geometry {
  Geometry(const Window& window, Tensor image_size, Tensor kernel_size);

  /// What the last window needs beyond `after`. It is negative where `ceil_mode` drops a window.
  Tensor overhang() const;
  /// The image with all the padding that its windows reach.
  Tensor padded(Tensor image, const Operand& value) const;
  /// Every window of a padded image, as [batch, channels, cells of the kernel, outputs...].
  Tensor windows(Tensor padded_image) const;

  Window window;
  Tensor image;
  Tensor kernel;
  /// The kernel's size with its dilation.
  Tensor extent;
  Tensor outputs;
  Tensor before;
  Tensor after;
  /// `after`, and what the last window of `ceil_mode` needs beyond it.
  Tensor reach;
};

Tensor spatial_size(Tensor x);

/// Pads the spatial axes, or crops them by negative amounts.
Tensor pad_spatial(Tensor x, Tensor before, Tensor after, const Operand& value = 0);

}  // namespace regraft::ops
