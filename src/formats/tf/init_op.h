#pragma once

#include <functional>

#include "formats/tf/model_file.h"
#include "ir/graph.h"

namespace regraft::tf {

/// Looks where TensorFlow's loader does, in the same order. Null if there is none.
ir::Node* find_init_op(const proto::MetaGraphDef& meta_graph, const ir::Graph& graph);

/// Runs nodes of the graph that is being read, for their effects.
using Runner = std::function<void(const ir::Nodes&)>;

/// Does what a SavedModel's init op does to its variables, which have just been restored. Tables are
/// filled apart. A variable that it alone would have given a value, and cannot, has none.
void run_init_op(ModelFile& file, ir::Graph& graph, const Runner& run);

}  // namespace regraft::tf
