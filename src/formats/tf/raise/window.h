#pragma once

#include "formats/tf/raise/standard.h"
#include "nn/geometry.h"

// What convolutions and pools share. Core ops have their channels first, and TensorFlow's have them last.
namespace regraft::tf {

/// A signal also gains a height of 1, as TensorFlow has no ops with one spatial axis.
Tensor to_image(Tensor x);
/// Undoes `to_image` for a tensor of this rank.
Tensor from_image(Tensor image, int rank);
/// What `to_image` does to a type and to a shape.
Type image_type(const Type& type);
Tensor image_shape(Tensor shape);

/// A list with an entry for each spatial axis as one with an entry for each axis of the image.
Shape image_list(Shape spatial, int64_t neutral = 1);

/// The attributes `strides`, `padding` and perhaps `explicit_paddings`, if they can describe the window.
/// `input` has all the axes, and `kernel` the spatial ones. Dilations are left to the caller.
std::optional<Attributes> window_attributes(const ops::Window& window, const Dims& input, const Dims& kernel,
                                            bool may_be_explicit);

/// The image with the padding that its windows cover, and no more.
Tensor padded_exactly(const ops::Window& window, Tensor x, Tensor kernel, const ops::Operand& value);

/// The same strides and dilations, without padding.
ops::Window unpadded(const ops::Window& window);

bool are_all(const Shape& list, int64_t value);

}  // namespace regraft::tf
