#pragma once

#include <string>

namespace regraft {

/// Throws if `path` is a folder that saving a model there would refuse to replace.
void check_destination(const std::string& path);

}  // namespace regraft
