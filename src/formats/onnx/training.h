#pragma once

#include <functional>
#include <string>
#include <vector>

#include "ir/graph.h"

// What ONNX has for training, beyond the ops that simply lower.
namespace regraft::onnx {

namespace proto {
class GraphProto;
class ModelProto;
}  // namespace proto

/// Replaces each Gradient node by a core one. Its attributes name tensors, which a lowering cannot look up.
void resolve_gradients(ir::Graph& graph);

/// Gives the graph its own step, if the model has one. `read_nodes` adds a graph's nodes to those of the main graph.
void read_training_info(const proto::ModelProto& model, ir::Graph& graph,
                        const std::function<void(const proto::GraphProto&)>& read_nodes);

/// What the nodes' files lack for training, as far as one can tell. A sentence each.
std::vector<std::string> training_notes(const ir::Nodes& nodes);

/// If the file fixed the node in training mode, makes it follow the mode of the run and returns true.
bool release_training_mode(ir::Node& node);

}  // namespace regraft::onnx
