#pragma once

#include "runtime/program.h"

namespace regraft {

/// Reschedules a program whose memory is not planned yet, so that it holds about `limit` bytes at most: values are
/// dropped, and their steps are run again when they are next needed. Where that cannot help, the limit is exceeded.
/// Returns false, and leaves the program unusable, if the steps would have to be repeated far too often.
bool rematerialize(Program& program, int64_t limit, const Backend& backend);

}  // namespace regraft
