#pragma once

#include <string>
#include <string_view>

#include "regraft/data.h"

// Between pictures and the tensors of a model, whichever way it orders their axes.
namespace regraft::data {

/// PNG or JPEG.
bool is_image(std::string_view bytes);

/// Decodes an image file and gives it the layout, size, channels and dtype of `input`. With a `path`, it notes a
/// resizing.
Array image_for(Tensor input, const std::optional<std::string>& path, std::string_view bytes,
                const ImageOptions& options);

}  // namespace regraft::data
