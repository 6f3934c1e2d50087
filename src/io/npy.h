#pragma once

#include <string>
#include <string_view>

#include "regraft/array.h"

// NumPy's file for one array.
namespace regraft::data {

bool is_npy(std::string_view bytes);

/// Takes every version of the format, in either byte order and either axis order.
Array decode_npy(std::string_view bytes);

/// The file is the header and then the bytes of the array.
struct Npy {
  std::string header;
  Array array;
};

/// A dtype that NumPy lacks, such as bfloat16, is widened to float32.
Npy encode_npy(const Array& array);

}  // namespace regraft::data
