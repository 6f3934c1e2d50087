#pragma once

#include "runtime/program.h"

// A dry run learns how much memory a run needs, when that depends on its iterations or on sizes in the data. It goes
// through the whole run and makes every array, but computes only the values that decide an iteration, a branch or a
// size.
namespace regraft {

/// Makes all other steps idle, which spoils the program for real runs. Returns how much of its arenas is still written.
int64_t prepare_dry_run(Program& program);

}  // namespace regraft
