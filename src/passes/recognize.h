#pragma once

#include "ir/graph.h"

namespace regraft {

/// The rewrite that finds `gelu` and `standardize` where a file spells them out in primitives.
Tensors recognize_composite(const ir::Node& node);

}  // namespace regraft
