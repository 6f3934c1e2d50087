#pragma once

#include "regraft/graph.h"

namespace regraft {

/// Throws if an output follows from a float that is reduced over the batch, whose size is the symbol `batch`. Whether
/// that shows in a result may depend on the data, as with a threshold on a maximum.
void refuse_reductions_over(const Dim& batch, const Graph& graph);

}  // namespace regraft
