#pragma once

#include "formats/format.h"
#include "regraft/error.h"

namespace regraft {

/// Throws if there is nothing to read.
void refuse_unreadable(const ModelSource& source);

/// Says what a file or a folder that no format knows seems to be: an error page, a Git LFS pointer, an archive,
/// another framework's file.
[[noreturn]] void refuse_unrecognized(const ModelSource& source);

/// Adds the cause to an error about one of the model's other files, if that is a Git LFS pointer or an error page.
Error with_missing_downloads(const Error& error, const ModelSource& source);

}  // namespace regraft
