#pragma once

#include <string>
#include <string_view>

#include "regraft/diff.h"

// NumPy's zip archive of named arrays.
namespace regraft::files {

bool is_npz(std::string_view bytes);

NamedArrays decode_npz(std::string_view bytes);

/// The same arrays always give the same bytes. There must be at least one.
std::string encode_npz(const NamedArrays& arrays);

}  // namespace regraft::files
