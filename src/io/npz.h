#pragma once

#include <string>
#include <string_view>

#include "base/files.h"
#include "regraft/diff.h"
#include "regraft/error.h"

// NumPy's zip archive of named arrays.
namespace regraft::data {

bool is_npz(std::string_view bytes);

/// An array of strings or objects is an error, unless there are `faults` to add that to.
NamedArrays decode_npz(std::string_view bytes, std::vector<std::pair<std::string, Error>>* faults = nullptr);

/// The same arrays always give the same bytes. There must be at least one.
void write_npz(FileWriter& file, const NamedArrays& arrays);

}  // namespace regraft::data
