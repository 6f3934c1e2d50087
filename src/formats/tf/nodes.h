#pragma once

#include <initializer_list>
#include <optional>
#include <string_view>

#include "ir/queries.h"

// Questions about a node of any dialect, asked in TensorFlow's terms.
namespace regraft::tf {

/// Whether a list of ops, with spaces between them, has this one.
bool has_word(std::string_view words, std::string_view word);

bool is_tf(const ir::Node& node);
bool is_op(const ir::Node& node, std::string_view op);
bool is_op(const ir::Node& node, std::initializer_list<std::string_view> ops);

/// Each node after its inputs, but for the NextIterations of a Merge. Any other cycle is left out, with what follows
/// it.
ir::Nodes forward_order(const ir::Graph& graph);

// State.

bool is_variable(const ir::Node& node);
/// How many of the first inputs are variables, arrays or stacks that the node changes.
size_t updated_inputs(const ir::Node& node);
/// Whether those are variables.
bool assigns_variable(const ir::Node& node);

// Input pipelines, which regraft does not run.

/// Whether the node takes elements from an iterator or a queue. Its outputs are fed in its place.
bool ends_pipeline(const ir::Node& node);
/// Whether the node fills a queue, or starts an iterator.
bool fills_pipeline(const ir::Node& node);

// The primitives of TensorFlow 1's control flow.

bool is_enter(const ir::Node& node);
bool is_exit(const ir::Node& node);
bool is_merge(const ir::Node& node);
bool is_next_iteration(const ir::Node& node);
bool is_switch(const ir::Node& node);

// Nodes with functions.

/// A call through an op such as PartitionedCall, or with the function's own name as the op.
bool is_call(const ir::Node& node);
bool is_while(const ir::Node& node);
/// An If or a Case, whose first input chooses the region that takes the others.
bool is_choice(const ir::Node& node);
/// Whether a branch gives this result only because another branch does.
bool is_absent(Tensor result);

// Copies.

/// An op that gives its only input.
bool is_identity(const ir::Node& node);
/// The input that an output is a copy of: through an identity, a function that returns its argument, or a loop that
/// leaves a variable as it is.
std::optional<size_t> forwarded_input(const ir::Node& node, size_t output);
/// What the tensor is a copy of, through any number of nodes.
Tensor original_of(Tensor tensor);
/// As `original_of`, but also through the Switches that lead into branches. `enters` gains the Enters on the way.
Tensor definition_of(Tensor tensor, ir::Nodes* enters = nullptr);

}  // namespace regraft::tf
