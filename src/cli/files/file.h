#pragma once

#include <string>
#include <string_view>

namespace regraft::files {

/// The whole of a file or a pipe.
std::string read_file(const std::string& path);

/// The path's extension in lower case, with its dot.
std::string extension_of(const std::string& path);

}  // namespace regraft::files
