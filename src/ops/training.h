#pragma once

#include <memory>
#include <unordered_map>
#include <unordered_set>

#include "ops/builder.h"

// A training step, and what ops do differently in training mode.
namespace regraft {

/// What a run in training mode needs to know of its variables.
struct TrainingMode {
  struct Statistics {
    std::shared_ptr<Cell> mean;
    std::shared_ptr<Cell> variance;
  };

  /// Those that its steps update. Without a step, the graph's weights.
  std::unordered_set<const Cell*> trained;
  /// The state that its steps were told to leave alone.
  std::unordered_set<const Cell*> held;
  /// Those that a file's own nodes assign to in the run.
  std::unordered_set<const Cell*> updated_by_file;
  /// By the scale or the offset of a frozen batch normalisation, for files whose training form does not read these.
  std::unordered_map<const Cell*, Statistics> frozen_statistics;
  /// By the running mean, for files that keep it apart from the node. A norm is frozen where it is 1.
  std::unordered_map<const Cell*, double> momenta;
};

}  // namespace regraft

namespace regraft::ops {

/// With Step. It computes nothing: its control inputs are the assignments, which run whenever it is fetched,
/// and any variables that it holds still.
/// An optimizer's step reads its learning rate and then the gradients, as they were before clipping.
/// One that only groups other nodes reads the tensors that it reports, such as the loss.
extern const OpDef step_op;

struct Step {
  /// Whether a run that includes the step is in training mode.
  bool training = false;
  bool only_groups = false;
  /// Whether this is Graph::training_step, or was so in a graph that has been grafted under a scope.
  bool is_graphs_own = false;
  bool operator==(const Step&) const = default;
  Attributes describe() const { return {{"training", training}}; }
};

/// What a stateless step puts before the name of a variable, for the output that is its next value.
inline constexpr std::string_view kNextPrefix = "next/";

ir::Node& step(ir::Graph& graph, const Tensors& reads, const ir::Nodes& assignments, Step params);

/// Graph::training_step, or null.
ir::Node* own_step(const ir::Graph& graph);
void declare_own_step(ir::Graph& graph, const Tensors& reported, const ir::Nodes& effects);

/// Whether one of the graph's steps asks for training mode.
bool has_step_in_training_mode(const ir::Graph& snapshot);

/// The lowered variable that a value is a copy, a view or a cast of, also from inside a region. Null if there is none.
const ir::Node* variable_behind(Tensor read);

/// Whether a run in training mode is to use a batch normalisation's stored statistics, and keep them. It is if it
/// trains none of the `weights`, of which some may be null. A layer without any is frozen if its `mean` is held, or a
/// constant.
bool is_frozen_norm(const Lowerer& lowerer, const Tensors& weights, Tensor mean);

/// Has the run end with `momentum * running + (1 - momentum) * batch` in the variable that `running` was read from, if
/// there is one. A layer that is used twice moves its statistics twice, and one in a loop on every iteration.
void move_statistic(Tensor running, Tensor batch, double momentum);

/// No variable can be assigned inside a region. This hands what was moved inside a loop or a branch to the graph
/// around.
void pass_out_moved_statistics(ir::Node& lowered);

}  // namespace regraft::ops
