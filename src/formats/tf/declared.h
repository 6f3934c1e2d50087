#pragma once

#include <optional>

#include "formats/tf/schema/graph.pb.h"
#include "ir/graph.h"

// What a file says about a node's outputs, before anything is lowered.
namespace regraft::tf {

/// One type for each output. `definition` is the file's own description of the op, if it has one. For an op that
/// neither the file nor regraft describes, there may be more outputs than this.
Types declared_outputs(const ir::Node& node, const proto::OpDef* definition);

/// Which output a function means by `node:argument:index`.
std::optional<size_t> output_position(const ir::Node& node, const proto::OpDef& definition, const std::string& argument,
                                      size_t index);

/// What is taken from a queue has the shapes that the queue declares.
void infer_dequeued_shapes(const ir::Graph& graph);

/// An input that a scoped export left unbound has no dtype of its own, so it takes the one that its readers compute in.
void infer_unbound_dtypes(const ir::Graph& graph);

}  // namespace regraft::tf
