#pragma once

#include <string>
#include <string_view>

#include "cli/commands.h"

// Between pictures and the tensors of a model, whichever way it orders their axes.
namespace regraft::cli {

/// Decodes an image file and gives it the layout, size, channels and dtype of `input`. With a `path`, it notes a
/// resizing.
Array image_for(Tensor input, const std::optional<std::string>& path, std::string_view bytes,
                const ImageArguments& arguments);

/// Any array as one [height, width, channels] image. A batch is stacked from top to bottom.
Array as_image(const Array& array, Layout layout);

}  // namespace regraft::cli
