#pragma once

#include <functional>
#include <string>
#include <unordered_map>

#include "ir/variables.h"
#include "regraft/graph.h"

// What training needs of a graph, whatever formats its nodes came from.
namespace regraft {

/// The variables that a reader made of what their file does not store as such, and that a checkpoint of version 1 may
/// therefore lack. Each name leads to that of the variable that the file merges it with, or to an empty one.
std::unordered_map<std::string, std::string> unstored_variables(const ir::Graph& graph);

/// Gives a weight of its own to each matrix that a reader tied to another, if `is_apart(name)`. Throws if a step has
/// been made for the two as one.
void untie_weights(ir::Graph& graph, const std::function<bool(const std::string&)>& is_apart);

/// Gives a constant this role, so that runs can assign to it. A variable keeps the role that it has.
void make_variable(ir::Node& stored, ir::Role role);

/// Readies a graph for training mode. Dropout and batch normalisation that a file fixed in that mode follow the mode of
/// each run from now on.
void hand_mode_to_runs(ir::Graph& graph);

/// What a run computes, ready to be lowered.
struct RunSnapshot {
  std::shared_ptr<ir::Graph> graph;
  /// Null for inference.
  std::shared_ptr<const TrainingMode> training;
};

/// The run is in training mode if `training` or one of its steps says so. It then includes the updates of batch
/// statistics that a file keeps apart from its model. Fetching a step's gradients freezes what fetching the step would.
RunSnapshot snapshot_run(const ir::Graph& graph, const Tensors& feeds, const Tensors& fetches, ir::Nodes targets,
                         bool training, const Tensors& kept = {});

/// Graph::compile, with a chance to add to the run what the user's graph is not to hold.
Function compile_amended(const Graph& graph, const std::vector<Fetch>& fetches, const Tensors& inputs,
                         const RunOptions& options, const std::function<void(ir::Graph& snapshot)>& amend);

/// What the step would need in training mode and the graph's files do not hold, such as a momentum. A sentence each.
/// `training` is that of the run.
std::vector<std::string> training_notes(const Graph& graph, Node step, bool training = false);

/// What `tensors` and `targets` lower to, with the sizes that the inputs declare, for looking inside a file's nodes.
/// Null if it takes a run to tell.
std::shared_ptr<ir::Graph> try_lower(const ir::Graph& graph, const Tensors& tensors, const ir::Nodes& targets = {},
                                     bool training = false);

/// Adds a step's scalars to a TensorBoard log.
using ScalarLog = std::function<void(int64_t step, const std::vector<std::pair<std::string, double>>& scalars)>;
ScalarLog open_scalar_log(const std::string& folder, int64_t first_step);

/// Graph::extract_step. With `shares_all`, the variables that the step only reads are inputs too.
Graph stateless_step(ir::Graph& graph, ir::Node& step, const NamedTensors& outputs, bool shares_all);

}  // namespace regraft
