#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "regraft/diff.h"

// NumPy's zip archive of named arrays.
namespace regraft::files {

bool is_npz(std::string_view bytes);

/// An array of strings or objects is an error, unless `may_skip` says otherwise of its name.
NamedArrays decode_npz(std::string_view bytes, const std::function<bool(const std::string&)>& may_skip = {});

/// The same arrays always give the same bytes. There must be at least one.
std::string encode_npz(const NamedArrays& arrays);

}  // namespace regraft::files
