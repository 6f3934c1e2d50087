#pragma once

#include <functional>
#include <vector>

#include "ir/graph.h"
#include "runtime/datum.h"

// Running a loop whose tapes do not fit in memory. It keeps checkpoints of its other variables, and makes the entries
// of a tape again when the backward loop reads them.
namespace regraft {

/// The positions of a While's variables that start empty, gain one element an iteration, and are only read by position.
std::vector<int> find_tapes(const ir::Node& loop);

struct TapedLoop {
  /// Runs one iteration, and replaces `values` by its results. Position 0 says whether to go on.
  std::function<void(int64_t iteration, std::vector<Datum>& values)> run_iteration;
  std::vector<int> tapes;
  /// The bytes that checkpoints and tape entries may take, unless they cannot do with so few.
  int64_t budget;
};

/// Runs the loop on `values`, and returns the number of iterations. The tapes that it gives keep `loop` until they die.
int64_t run_with_checkpoints(TapedLoop loop, std::vector<Datum>& values);

}  // namespace regraft
