#pragma once

#include <string>

namespace regraft {

/// Throws if there is nothing to read at `path`, or if its first bytes show it to be something else than a model:
/// an error page, a Git LFS pointer, an archive, another framework's file.
void refuse_known_non_models(const std::string& path);

}  // namespace regraft
