#pragma once

#include "ops/builder.h"

// Resizing and cropping as `tf.image` does it, and so Keras. Images are [batch, height, width, channels], and all
// methods but the nearest give float32.
namespace regraft::ops {

Tensor resize_images(Tensor images, Tensor size, Interpolation method, bool align_corners, bool half_pixel);
/// Each input pixel counts by how much of it the output pixel covers. The last one also stands for what lies beyond it.
Tensor resize_area(Tensor images, Tensor size, bool align_corners);
/// Output pixel i lies at `(i + 0.5 - translation) / scale`. The filter is such as "triangle" or "lanczos3".
Tensor scale_and_translate(Tensor images, Tensor size, Tensor scales, Tensor translations, const std::string& filter,
                           bool antialias);
/// A box is top, left, bottom and right, from 0 to 1. What lies outside its image is `fill`.
Tensor crop_and_resize(Tensor images, Tensor boxes, Tensor image_of_box, Tensor size, bool is_nearest, double fill);

}  // namespace regraft::ops
