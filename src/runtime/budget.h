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

/// Plans the program's memory with the least recomputation that brings it within `target` bytes, or else with the
/// smallest footprint that can be had. That does not depend on the target, so asking for it succeeds.
void plan_within(Program& program, int64_t target, const Backend& backend);

/// The estimated time of one pass through every region.
double estimated_seconds(Program& program);

}  // namespace regraft
