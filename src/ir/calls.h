#pragma once

#include <memory>
#include <unordered_set>
#include <vector>

#include "ir/copy.h"

// A call is *opened* for whoever must see into it: its body is copied beside it, and the call turns into a node that
// only passes the results on, so that the tensors which a user holds stay valid. A file says more about a call than
// about its nodes, such as its function for training. So the private copies that are saved or run *close* each call
// whose body is still as it was.
namespace regraft::ir {

/// Inputs: the results of the body, then the arguments that it does not read. Its control inputs are the body's
/// effects.
extern const OpDef return_op;

/// The call that a node of that op was. Null for any other node.
const Operation* opened_call(const Node& node);

/// Copies `body` beside `node`, under its name, with `arguments` for its parameters, and makes the node return its
/// results.
void open_with(Node& node, const std::shared_ptr<const Graph>& body, const Tensors& arguments);

/// Closes the calls that are unedited, and whose inner tensors only their own nodes read. `wanted` count as read. With
/// `needed`, the core nodes that are not in it do not count, and lose such operands.
void close_calls(Graph& copy, const std::unordered_set<Tensor>& wanted = {},
                 const std::unordered_set<const Node*>* needed = nullptr);

/// Hands the readers of a `return` its results, and removes it. Returns false, and changes nothing, if one of the
/// graph's outputs could then not wait for an effect.
bool dissolve(Node& node);

/// Fills an empty graph with the parameters, live nodes, results and effects of a region. Names are kept, constants
/// get cells of their own, and the regions within are shared. Only the first `parameters` are copied.
TensorMap copy_body(const Graph& region, Graph& empty, size_t parameters);

/// Whether a loop or a branch no longer has the subgraphs that its file holds.
bool has_edited_body(const Node& node);

}  // namespace regraft::ir
