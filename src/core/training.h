#pragma once

#include "core/builder.h"

// A training step, and what ops do differently in training mode.
namespace regraft::ops {

/// With Step. It computes nothing: its control inputs are the assignments, which run whenever it is fetched.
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

/// Whether a batch normalisation that is lowered at the cursor can follow the mode of the run. One in a branch belongs
/// to a model that has a switch of its own, and in a loop no variable can be assigned.
bool can_move_statistics(ir::Graph& lowered);

/// The lowered variable that a value is a copy or a cast of, or null.
const ir::Node* variable_behind(Tensor read);

/// Has the run end with `momentum * running + (1 - momentum) * batch` in the variable that `running` was read from, if
/// there is one. A layer that is used twice moves its statistics twice.
void move_statistic(Tensor running, Tensor batch, double momentum);

}  // namespace regraft::ops
