#pragma once

#include "formats/tf/schema/graph.pb.h"
#include "ir/graph.h"

// Nodes that came from a TensorFlow file, and go back into one as they are.
namespace regraft::tf {

/// What becomes of weights and state.
enum class Storage : uint8_t { constants, variables };

/// Whether an input is the handle of a resource, and not a value.
bool takes_handle(const ir::Node& node, size_t input);

/// Whether the node can be written as it is, or nearly. One that needs a variable where there will be none cannot.
bool can_keep(const ir::Node& node, Storage storage);

/// Whether the node may assign to a variable, itself or in its functions.
bool changes_variable(const ir::Node& node);

/// Whether a node of a file still has all the attributes that it was read with, and no others.
bool has_original_attributes(const ir::Node& node, const proto::NodeDef& definition);

/// The node's definition, without inputs. A node that passed on or read a handle passes on the value if that is all
/// that is left of the variable.
proto::NodeDef kept_definition(const ir::Node& node, Storage storage);

/// The nodes but for those that only the savers of their files need, since saving makes a new one.
ir::Nodes without_savers(const ir::Graph& graph);

}  // namespace regraft::tf
