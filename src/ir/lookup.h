#pragma once

#include <string>

#include "ir/graph.h"

// Finding what a user names or hands in, with errors that help.
namespace regraft::ir {

/// A miss suggests near names.
Tensor tensor_named(const Graph& graph, const std::string& name);
Node& node_named(const Graph& graph, const std::string& name);

/// "; did you mean 'a', 'b'?", or nothing if no candidate is near.
std::string suggest_names(const std::string& name, const std::vector<std::string>& candidates);

/// Throws unless the node is in this very graph, outside its loops and branches.
void check_member(const Graph& graph, const Node& node);
void check_member(const Graph& graph, Tensor tensor);

/// The type of whatever is fed for a tensor or stands in for it. An input's is known without inferring anything.
const Type& expected_type(Tensor tensor);

}  // namespace regraft::ir
