#pragma once

#include "formats/format.h"

// A model that is saved unedited in its own format is the same file again, with the weights as they are now.
namespace regraft::tf {

/// Frozen: the variables become constants. As text if the path ends in `.pbtxt`.
void write_graph_def(const SaveRequest& request, const std::string& path);
void encode_graph_def(const SaveRequest& request, const ByteSink& sink);
/// `X.meta`, with the checkpoint `X`.
void write_meta_graph(const SaveRequest& request, const std::string& path);
/// Throws if something is there, other than an empty folder or a SavedModel.
void check_replaceable(const std::string& folder);
void write_saved_model(const SaveRequest& request, const std::string& folder);
/// Adds a file with the graph to a TensorBoard log folder.
void write_event_file(const SaveRequest& request, const std::string& folder);

}  // namespace regraft::tf
