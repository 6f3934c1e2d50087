#pragma once

#include "ir/graph.h"

// Reads activation functions out of their formulas. Each gives the argument of the one that a node ends, or null.
// Nothing else may read the gate that the argument is multiplied by, as a backward pass would.
namespace regraft {

struct GeluMatch {
  Tensor x = {};
  bool approximate = false;
};

GeluMatch match_gelu(const ir::Node& node);
Tensor match_silu(const ir::Node& node);
Tensor match_hard_swish(const ir::Node& node);

}  // namespace regraft
