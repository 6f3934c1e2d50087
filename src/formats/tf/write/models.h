#pragma once

#include <optional>

#include "formats/tf/checkpoint/writer.h"
#include "formats/tf/model_file.h"
#include "ir/graph.h"
#include "regraft/graph.h"

// What each kind of file holds, put together in memory.
namespace regraft::tf {

struct Model {
  proto::MetaGraphDef meta_graph;
  CheckpointWriter checkpoint;
  /// The SavedModel whose assets belong to this one, or empty.
  std::string original_folder;
  /// Whether the graph of objects is that SavedModel's too, so that Keras's description of it still holds.
  bool has_original_objects = false;
  /// Whether the weights are too, and with them its fingerprint.
  bool has_original_weights = false;
  /// Those with other tags, which share the checkpoint.
  std::vector<proto::MetaGraphDef> other_graphs = {};
};

/// The file that the graph was read from, with today's weights, if the graph is unedited and that file will do.
std::optional<Model> as_loaded(const ir::Graph& graph, FileKind kind, const SaveOptions& options);

/// The keys of the interface are the names of nodes.
Model frozen_graph(ir::Graph& graph, const SaveOptions& options);
/// As `frozen_graph`, but with variables, whose values are left out.
Model graph_for_viewing(ir::Graph& graph, const SaveOptions& options);

/// What becomes of a tensor from outside the saved scope.
enum class Unbound : uint8_t { placeholder, left_open };

struct Signature;

/// With collections, the interface as a signature, and those of `others` whose nodes are all there.
Model graph_with_saver(ir::Graph& graph, const SaveOptions& options, Unbound unbound,
                       const std::vector<Signature>& others);

/// For a SavedModel.
Model servable(ir::Graph& graph, const SaveOptions& options, const std::vector<Signature>& others);

}  // namespace regraft::tf
