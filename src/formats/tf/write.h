#pragma once

#include <string>

#include "ir/graph.h"
#include "regraft/graph.h"

// A model that is saved unedited in its own format is the same file again, with the weights as they are now.
namespace regraft::tf {

/// Frozen: the variables become constants. As text if the path ends in `.pbtxt`.
void write_graph_def(ir::Graph& graph, const std::string& path, const SaveOptions& options);
/// `X.meta`, with the checkpoint `X`.
void write_meta_graph(ir::Graph& graph, const std::string& path, const SaveOptions& options);
/// Throws if something is there, other than an empty folder or a SavedModel.
void check_replaceable(const std::string& folder);
/// Makes that check first.
void write_saved_model(ir::Graph& graph, const std::string& folder, const SaveOptions& options);
/// Adds a file with the graph to a TensorBoard log folder.
void write_event_file(ir::Graph& graph, const std::string& folder, const SaveOptions& options);

}  // namespace regraft::tf
