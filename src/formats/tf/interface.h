#pragma once

#include <optional>
#include <string>
#include <vector>

#include "formats/tf/schema/model.pb.h"
#include "ir/graph.h"

namespace regraft::tf {

/// In order, and without those that only name the init op or a training op.
std::vector<std::string> signature_keys(const proto::MetaGraphDef& meta_graph);

/// Sets the graph's inputs and outputs: from the signature that is asked for, else from `serving_default` or the only
/// one, and failing that from how the nodes are connected.
/// Returns the key of that signature, or an empty one.
std::string declare_interface(const proto::MetaGraphDef& meta_graph, const std::optional<std::string>& signature,
                              ir::Graph& graph);

/// Text that changes whenever the inputs, their shapes or the outputs do.
std::string describe_interface(const ir::Graph& graph);

}  // namespace regraft::tf
