#pragma once

#include <string>
#include <string_view>

#include "regraft/array.h"

// NumPy's file for one array.
namespace regraft::files {

bool is_npy(std::string_view bytes);

/// Takes every version of the format, in either byte order and either axis order.
Array decode_npy(std::string_view bytes);

/// A dtype that NumPy lacks, such as bfloat16, is widened to float32.
std::string encode_npy(const Array& array);

}  // namespace regraft::files
