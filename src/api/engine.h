#pragma once

#include "ir/dialect.h"

// The state that all graphs share.
namespace regraft {

/// Folds constants with the CPU's kernels, and infers types by lowering.
const Evaluator& evaluator();

/// The key of the next run that needs random numbers.
int64_t draw_run_key();

/// Makes every graph infer its types and compile again, since the meaning of an op has changed.
void invalidate_all_graphs();

}  // namespace regraft
