#pragma once

#include <string>

#include "regraft/error.h"

namespace regraft {

/// Throws if there is nothing to read at `path`, or if its first bytes show it to be something else than a model:
/// an error page, a Git LFS pointer, an archive, another framework's file.
void refuse_known_non_models(const std::string& path);

/// Says what a file or a folder that no reader knows seems to be.
[[noreturn]] void refuse_unrecognized(const std::string& path);

/// Adds the cause to an error about one of the model's other files, if that is a Git LFS pointer or an error page.
Error with_missing_downloads(const Error& error, const std::string& path);

}  // namespace regraft
