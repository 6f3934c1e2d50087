#pragma once

#include <memory>
#include <vector>

#include "ir/graph.h"

// Saving a model that changes its own variables, such as a stateful LSTM, where a file cannot assign.
namespace regraft {

/// Finds the variables that a lowered graph assigns and that a later call's results depend on, and adds their new
/// values to its results.
std::vector<std::shared_ptr<Cell>> return_carried_state(ir::Graph& lowered);

/// Turns a stored tensor into the input `name`, and declares `next` as the output `next/name`.
void declare_carried_state(ir::Node& leaf, std::string name, Tensor next);

}  // namespace regraft
