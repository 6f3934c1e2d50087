#pragma once

#include "ir/graph.h"

// From TensorFlow's data flow, with its cycles, dead tensors and mutable state, to pure and acyclic regions.
//
// All of this rewrites a private copy of the user's graph. The primitives stay in it, as identities, so that their
// tensors are still given types. What cannot be run becomes a node that fails when it is lowered, and so harms nothing
// else; only a malformed loop or branch throws.
namespace regraft::tf {

/// Runs the next three passes, also on copies of the functions that need them or that change state.
void fold_control_flow(ir::Graph& graph);

/// Tells the users of each TensorArray and stack what kind it is, and gives each gradient array a node of its own.
void link_arrays(ir::Graph& graph);

/// Makes a While of each frame. After its predicate, its `cond` gives the values that the body starts from.
void fold_loops(ir::Graph& graph);

/// Makes an If or a Case of what lies between Switches and Merges. The graph must have no frames.
void fold_branches(ir::Graph& graph);

/// Makes each handle stand for the contents of its variable, array or stack. A node that changes one gains an output
/// with the new contents, and the nodes ordered after it read that. Variables are stored at the end of the run.
void thread_state(ir::Graph& snapshot);

// The attributes that `link_arrays` sets.

/// On an op of a gradient array, which grows as needed and adds up what is written to one place.
inline constexpr const char* kOnGradientArray = "_on_gradient_array";
/// On an op of a stack of shapes or sizes: the rank of one element.
inline constexpr const char* kRankOfSizes = "_rank_of_sizes";

}  // namespace regraft::tf
