#pragma once

#include <unordered_set>

#include "ir/graph.h"

// Orders and reachability. Nothing here recurses, and all of it takes linear time.
namespace regraft::ir {

/// `roots` and all that they need, through data and control edges, each node after its inputs. The producers of the
/// tensors in `cut` are not followed. In a cycle, which only a TF1 loop may form, one edge points backwards.
Nodes ancestors(const Nodes& roots, const std::unordered_set<Tensor>& cut = {});

/// As `ancestors`, but by position wherever the edges allow.
Nodes ancestors_by_position(const Nodes& roots);

/// The same for the nodes that compute these values.
Nodes ancestors_of(const Tensors& values);

/// What the results and effects of a region need, each node after its inputs and otherwise by position.
Nodes live_nodes(const Graph& graph);

/// Removes the nodes that `live_nodes` leaves out, except for parameters.
void remove_dead_nodes(Graph& graph);

}  // namespace regraft::ir
