#pragma once

#include <string>
#include <string_view>
#include "base/files.h"
#include "regraft/array.h"
#include "regraft/diff.h"
#include "regraft/error.h"

// NumPy's file for one array, and its zip archive of named arrays.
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

bool is_npz(std::string_view bytes);

/// An array of strings or objects is an error, unless there are `faults` to add that to.
NamedArrays decode_npz(std::string_view bytes, std::vector<std::pair<std::string, Error>>* faults = nullptr);

/// The same arrays always give the same bytes. There must be at least one.
void write_npz(FileWriter& file, const NamedArrays& arrays);

}  // namespace regraft::data
