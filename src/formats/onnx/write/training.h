#pragma once

#include "formats/onnx/write/storage.h"
#include "ir/graph.h"
#include "regraft/graph.h"

// Writing what training adds to a model.
namespace regraft::onnx {

/// Moves `algorithm`, the model of the step that `stateless_step` gave for `graph`, into the `training_info` of
/// `exported`, which `graph` and `options` gave.
void add_training_info(ExportedModel& exported, ExportedModel algorithm, const ir::Graph& graph,
                       const SaveOptions& options);

/// Makes the copy of a node's message say what `release_training_mode` did to the node.
void drop_training_outputs(const ir::Node& node, proto::NodeProto& message);

}  // namespace regraft::onnx
