#pragma once

#include "formats/tf/write/models.h"

// A model is loaded by one signature, and keeps its others when it is edited and saved.
namespace regraft::tf {

struct Signature {
  std::string key;
  ir::NamedTensors inputs;
  ir::NamedTensors outputs;
  /// As the file had it. Null for the graph's own interface.
  const proto::SignatureDef* original = nullptr;
};

/// The file with signatures that the graph was loaded from, and not grafted from. Null if there is none.
const ModelFile* source_file(const ir::Graph& graph);

/// The keys that the graph's own interface is saved under, when `others` are saved too.
std::vector<std::string> own_keys(const ir::Graph& graph, const std::vector<Signature>& others);

/// The other signatures of the source file, as far as their tensors are still in the graph.
std::vector<Signature> other_signatures(const ir::Graph& graph);

/// Throws if `model` is to take the place of the source file, and lacks a signature or a graph of it.
void check_nothing_lost(const ir::Graph& graph, const Model& model, const std::string& file);

}  // namespace regraft::tf
