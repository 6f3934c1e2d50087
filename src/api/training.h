#pragma once

#include <functional>
#include <string>
#include <unordered_map>

#include "ir/graph.h"
#include "regraft/graph.h"

// What training needs of a graph, whatever formats its nodes came from.
namespace regraft {

/// The names that users know stored tensors by: a variable's own, where it has one besides its tensor's.
class StoredNames {
 public:
  explicit StoredNames(const ir::Graph& graph);
  const std::string& operator[](Tensor stored) const;

 private:
  std::unordered_map<Tensor, std::string> aliases_;
};

/// The weights and the state, in the graph's order.
NamedTensors variables_of(const ir::Graph& graph);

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
                         bool training);

/// What the step would need in training mode and the graph's files do not hold, such as a momentum. A sentence each.
/// `training` is that of the run.
std::vector<std::string> training_notes(const Graph& graph, Node step, bool training = false);

/// The inputs that the nodes need, in the graph's order and under the names of its interface.
NamedTensors inputs_needed_by(const ir::Graph& graph, const ir::Nodes& roots);

/// Adds a step's scalars to a TensorBoard log.
using ScalarLog = std::function<void(int64_t step, const std::vector<std::pair<std::string, double>>& scalars)>;
ScalarLog open_scalar_log(const std::string& folder, int64_t first_step);

/// Graph::extract_step. With `shares_all`, the variables that the step only reads are inputs too.
Graph stateless_step(ir::Graph& graph, ir::Node& step, const NamedTensors& outputs, bool shares_all);

}  // namespace regraft
