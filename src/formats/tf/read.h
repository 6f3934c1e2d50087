#pragma once

#include <functional>
#include <string>

#include "formats/format.h"
#include "formats/layer_settings.h"

namespace regraft::tf {

/// The model that a path stands for: the newest version in a folder that TensorFlow Serving would take, or the
/// MetaGraphDef beside a checkpoint. Any other path stands for itself.
std::string locate(const std::string& path);
/// The folder, for the `saved_model.pb` of a SavedModel. Any other path stands for itself.
std::string folder_of_saved_model(const std::string& path);

/// Whether it is a GraphDef, a MetaGraphDef or a SavedModel, in binary or text form.
bool sniff(const ModelSource& source);

/// What reading needs of the layers above.
struct Services {
  /// Runs nodes of the graph for their effects.
  std::function<void(const ir::Nodes&)> run;
  /// Computes tensors of the graph.
  std::function<std::vector<Array>(const Tensors&)> fetch;
  /// Adds what Keras 2's description of a layer says to the record.
  std::function<void(const SavedLayer&, LayerSettings&)> read_layer;
};

/// Fills an empty graph with the file's nodes, its variables' saved values, and its inputs and outputs.
void read(const ModelSource& source, const LoadOptions& options, const Services& services, ir::Graph& graph);

}  // namespace regraft::tf
