#pragma once

#include <unordered_map>

#include "ir/graph.h"

namespace regraft::ir {

using TensorMap = std::unordered_map<Tensor, Tensor>;

/// Copies nodes into `target`, in any order and cycles included, without their names. A tensor that is already in
/// `mapping` is replaced by its entry; the others are added to it. Cells and regions are shared. Control edges from
/// nodes that are not copied are dropped. Returns the copy of each node.
Nodes copy_nodes(const Nodes& nodes, Graph& target, TensorMap& mapping);

/// As `copy_nodes`, for a graph that a user will hold. Weights get cells of their own, and names and aliases come along
/// with `prefix` for `old_prefix`, with a suffix where they are taken.
Nodes transplant(const Nodes& nodes, Graph& target, TensorMap& mapping, const std::string& prefix = {},
                 const std::string& old_prefix = {});

/// A private copy of what is needed to compute `fetches` and to run `targets` when `feeds` are given. The feeds become
/// its parameters, the fetches its results, and the targets control inputs of its exit. Names are kept.
std::shared_ptr<Graph> snapshot(const Graph& graph, const Tensors& feeds, const Tensors& fetches, const Nodes& targets);

}  // namespace regraft::ir
