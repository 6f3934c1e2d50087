#pragma once

#include "ir/queries.h"

// What a node is: a file's node as its dialect says, and a core node by its op.
namespace regraft {

NodeKind kind_of(const ir::Node& node);
bool is_kind(const ir::Node& node, std::initializer_list<NodeKind> kinds);

/// Whether the node changes state, or is part of a branch or a loop that is spelt out as edges.
bool is_flow_or_state(const ir::Node& node);

/// Whether the first input chooses the one region that runs.
bool is_branch(const ir::Node& node);
/// Whether it is that, or a loop.
bool has_bodies(const ir::Node& node);

/// The author's name for the module that a node belongs to, such as "layer4.0.conv1". Empty if its file does not say.
std::string module_name(const ir::Node& node);

/// These give a channel axis that counts from the start, and nothing where a rank is unknown.
std::optional<LinearLayer> as_linear(const ir::Node& node);
std::optional<BatchNormLayer> as_batch_norm(const ir::Node& node);

/// Whether the node changes this input in place.
bool stores_into(const ir::Node& node, size_t input);

}  // namespace regraft
