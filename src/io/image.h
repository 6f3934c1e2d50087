#pragma once

#include <string>
#include <string_view>

#include "regraft/array.h"

// Images are float32 [height, width, channels] arrays with values in [0, 1].
namespace regraft::data {

/// PNG or JPEG.
bool is_image(std::string_view bytes);

/// Upright, by its EXIF tag. `channels` is 1 for grey, 3 for RGB, 4 for RGBA, or 0 for what the file has.
Array decode_image(std::string_view bytes, int channels);

/// With 8 bits to a channel. It also takes uint8.
std::string encode_png(const Array& image);

/// `saliency_map` of [height, width, channels].
Array heat_map(const Array& gradient);

}  // namespace regraft::data
