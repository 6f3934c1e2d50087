#pragma once

#include <string>
#include <string_view>

#include "regraft/error.h"

namespace regraft::files {

/// The whole of a file or a pipe.
std::string read_file(const std::string& path);

/// Calls `decode` with the file's contents, and puts the path before any error about them.
template <class Decode>
auto decode_file(const std::string& path, const Decode& decode) {
  const std::string bytes = read_file(path);
  try {
    return decode(std::string_view{bytes});
  } catch (const Error& error) {
    throw error.within(path);
  }
}

/// The path's extension in lower case, with its dot.
std::string extension_of(const std::string& path);

}  // namespace regraft::files
