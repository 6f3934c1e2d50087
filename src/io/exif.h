#pragma once

#include <string_view>

namespace regraft::data {

/// How to read a picture's stored pixels so that it stands upright.
struct Orientation {
  /// Whether its stored rows are its columns.
  bool transposed = false;
  /// Whether to take the stored rows, and the pixels of each, from the last to the first.
  bool rows_reversed = false;
  bool columns_reversed = false;
};

/// By the EXIF tag of a PNG or JPEG file. As in viewers, a damaged tag counts as none.
Orientation orientation_of(std::string_view image);

}  // namespace regraft::data
