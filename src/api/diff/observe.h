#pragma once

#include <vector>

#include "regraft/graph.h"

// Looking at a graph's tensors while it runs.
namespace regraft::diffing {

/// What `roots` are computed from, themselves included, each after its operands. It leaves out what is inside a loop or
/// a branch, and what lies behind the tensors that are fed.
Tensors upstream(const Graph& graph, const Tensors& roots, const Feeds& feeds);

/// Those that have one value in every run, and one that an array can hold: not lists or strings.
Tensors fetchable(const Graph& graph, const Tensors& candidates, const Feeds& feeds);

/// Runs the graph, and puts back any variable that this assigns.
std::vector<Array> observe(const Graph& graph, const Tensors& tensors, const Feeds& feeds);

}  // namespace regraft::diffing
