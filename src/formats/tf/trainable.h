#pragma once

#include "ir/graph.h"

// A bare GraphDef does not say what can be trained, so that is told from how a value is used.
namespace regraft::tf {

/// Whether a stored value is a running statistic, a counter or an optimizer's slot.
bool is_used_as_state(const ir::Node& leaf);

/// In a graph without variables, makes weights of the constants that were trained variables or that a layer uses as its
/// own, and state of batch statistics.
void find_frozen_weights(ir::Graph& graph);

/// The attribute in which regraft writes the role of a Const.
inline constexpr const char* kRoleAttribute = "_regraft_role";

}  // namespace regraft::tf
