#pragma once

#include "runtime/program.h"

// Fitting a program and its regions into a memory budget.
namespace regraft {

/// Every region of the program, itself first.
std::vector<Program*> programs_in(Program& program);

/// What a planned program is known to need, over all its regions.
struct Footprint {
  /// Arenas and prepared values, which last from run to run.
  int64_t persistent = 0;
  /// The peak of what a run allocates, as far as sizes are known.
  int64_t transient = 0;

  int64_t total() const { return persistent + transient; }
};

Footprint footprint_of(Program& program);

/// Reschedules a program whose memory is not planned yet, so that it holds about `limit` bytes at most: values are
/// dropped, and their steps are run again when they are next needed. Where that cannot help, the limit is exceeded.
/// Returns false, and leaves the program unusable, if the steps would have to be repeated far too often.
bool rematerialize(Program& program, int64_t limit, const Backend& backend);

/// Plans the program's memory with the least recomputation that brings it within `target` bytes, or else with the
/// smallest footprint that can be had. That does not depend on the target, so asking for it succeeds.
void plan_within(Program& program, int64_t target, const Backend& backend);

/// The estimated time of one pass through every region.
double estimated_seconds(Program& program);

/// A dry run learns how much memory a run needs, when that depends on its iterations or on sizes in the data. It makes
/// every array, but computes only the values that decide an iteration, a branch or a size. This makes all other steps
/// idle, which spoils the program for real runs. Returns how much of its arenas is still written.
int64_t prepare_dry_run(Program& program);

}  // namespace regraft
