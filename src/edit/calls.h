#pragma once

#include <functional>

#include "ir/graph.h"
#include "regraft/graph.h"

// Seeing into the calls of a file's functions; see ir/calls.h.
namespace regraft {

using NodeTest = std::function<bool(const ir::Node&)>;

/// Whether the test holds for a node in the regions of this one, at any depth.
bool holds_inside(const ir::Node& node, const NodeTest& test);

/// Opens the calls that pass the test and that `roots` or the graph's outputs need, so not a saver's. In a graph
/// without outputs, all are needed.
void open_calls(ir::Graph& graph, const NodeTest& test = {}, const ir::Nodes& roots = {});

/// Replaces the calls that are open by their bodies for good, and returns how many.
int64_t inline_opened_calls(ir::Graph& graph);
/// The same for all calls, but for those that only change variables, as a saver's does.
int64_t inline_all_calls(ir::Graph& graph);

/// A call is lowered whole, so one that also gives strings which nothing reads is inlined in the snapshot of a run.
void shed_strings(ir::Graph& snapshot);

/// A copy with the same names and cells, in which each opened call is closed or else inlined. The options are made to
/// refer to it. Null if no call is open.
std::shared_ptr<ir::Graph> copy_for_saving(const ir::Graph& graph, SaveOptions& options);

/// Replaces a node by one of its regions, whose parameters are its last inputs.
void inline_region(ir::Node& node, const ir::Graph& region);

}  // namespace regraft
