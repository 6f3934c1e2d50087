#pragma once

#include "nn/geometry.h"
#include "ops/convolution.h"

// What is built around convolutions and sliding windows. Images are [batch, channels, spatial...] unless told
// otherwise.
namespace regraft::ops {

inline Axes spatial_axes(Tensor x) { return axis_range(2, x.rank()); }

/// Transposes a kernel of [sizes..., input channels, output channels], as TensorFlow and Keras have it, into weights.
Axes kernel_to_weights(int rank);
inline Tensor to_weights(Tensor kernel) { return transpose(kernel, kernel_to_weights(kernel.rank())); }
/// Applies a function of one batch axis to a tensor that has `count` of them.
Tensor over_batch_axes(Tensor x, int64_t count, const std::function<Tensor(Tensor)>& function);

/// The spatial sizes that a window at each pixel of `x` covers, its padding included.
Tensor covered_shape(Tensor x, const Operand& kernel, const Window& window);
/// The gradient of the convolution of an image with these spatial sizes.
Tensor conv_transpose_to(Tensor x, Tensor weights, Tensor sizes, const Convolution& how);
/// The padding crops the result, and `extra` lengthens it. If `sizes` are given, or the padding is automatic, they
/// decide the cropping instead.
Tensor conv_transpose(Tensor x, Tensor weights, Convolution how, const Shape& extra, Tensor sizes = {});

/// A convolution whose every tap is moved. `offsets` is [batch, offset_groups * kernel cells * spatial axes,
/// output...], and `mask`, if there is one, weighs the taps.
Tensor deform_conv(Tensor x, Tensor weights, Tensor offsets, Tensor mask, const Convolution& how,
                   int64_t offset_groups);

/// Every window of a channels-last image, as [batch, output positions..., kernel cells, channels].
Tensor extract_patches(Tensor x, const Shape& kernel, const Window& window, const Operand& fill);
/// Adds each column of [batch, channels * kernel cells, positions] to its window of an image.
Tensor col2im(Tensor columns, Tensor image_size, Tensor kernel, const Window& window);

// Moving blocks of pixels into the channels, and back.

/// Gives `block`, if it can split axes of `x`.
const Shape& checked_block(const Shape& block, Tensor x);
/// Splits each of the axes from `first` on in two: which block, and where in the block.
Tensor split_into_blocks(Tensor x, int64_t first, const Shape& block);
/// Undoes that for `count` axes.
Tensor merge_blocks(Tensor x, int64_t first, int64_t count);

/// How a deep image is laid out. `pixel_shuffle` is as PyTorch's: the place in the block varies faster than the
/// channel.
enum class DepthOrder : uint8_t { channels_last, channels_first, pixel_shuffle };

Tensor space_to_depth(Tensor x, int64_t size, DepthOrder order);
Tensor depth_to_space(Tensor x, int64_t size, DepthOrder order);

}  // namespace regraft::ops
