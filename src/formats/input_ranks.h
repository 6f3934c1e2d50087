#pragma once

#include <functional>
#include <optional>

#include "ir/graph.h"

namespace regraft {

/// Declares a rank for each input that has none, unless `keeps` holds for its node. Where the model leaves a choice,
/// the rank stays open, and this returns what to say if that will not do.
std::optional<Error> settle_ranks(ir::Graph& graph, const std::function<bool(const ir::Node&)>& keeps);

}  // namespace regraft
