#pragma once

#include "formats/onnx/raise/node.h"
#include "ops/window.h"

namespace regraft::onnx {

/// A Window laid over one image, with its padding worked out. Each tensor has an entry for each spatial axis, and is a
/// constant wherever the sizes allow.
struct Geometry {
  Geometry(const ops::Window& window, Tensor image_size, Tensor kernel_size);

  /// How ONNX's attributes say this, or nothing if the image has to be padded by a node of its own.
  /// Leaves the dilations out unless there are some, as old opsets do not have them everywhere.
  std::optional<Attributes> attributes() const;
  /// For an image that is padded already.
  Attributes unpadded_attributes() const;

  /// The image with all the padding that its windows reach.
  Tensor padded(Tensor image, const ops::Operand& value) const;
  /// Every window of a padded image, as [batch, channels, cells of the kernel, outputs...].
  Tensor windows(Tensor padded_image) const;

  ops::Window window;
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
Tensor pad_spatial(Tensor x, Tensor before, Tensor after, const ops::Operand& value = 0);

}  // namespace regraft::onnx
