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

/// Whether a run of the tensors assigns to a variable.
bool changes_variables(const Graph& graph, const Tensors& tensors, const Feeds& feeds);

/// Runs the graph `calls` times, and puts back any variable that this assigns. Returns what the last call gives.
std::vector<Array> observe(const Graph& graph, const Tensors& tensors, const Feeds& feeds, int calls = 1);

}  // namespace regraft::diffing
