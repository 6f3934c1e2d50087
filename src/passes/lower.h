#pragma once

#include <functional>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "ir/copy.h"
#include "ir/graph.h"

// From a user's graph to core ops alone, with every Gradient node expanded.
namespace regraft {

/// Lets each dialect turn a snapshot into acyclic data flow. Call it once, before `lower`.
void restructure(ir::Graph& snapshot);

/// The `op` of the identity that stands for an x of a gradient. To read past one would cut the gradient off.
inline constexpr std::string_view kGradientTarget = "gradient_target";

struct Lowered {
  std::shared_ptr<ir::Graph> graph;
  /// The user's constants that went into it, each with the version that was read.
  std::vector<std::pair<std::shared_ptr<const Cell>, uint64_t>> constants;
};

struct LowerOptions {
  /// Null for inference.
  std::shared_ptr<const TrainingMode> training = {};
  /// The label for the value that computes one of the user's tensors, or an empty one.
  std::function<std::string(Tensor)> label_for = {};
  /// Is told what training needs and a file does not hold.
  std::function<void(const std::string&)> note = {};
};

/// `feeds` says what is known of each parameter of the snapshot.
Lowered lower(const ir::Graph& snapshot, const std::vector<Facts>& feeds, const LowerOptions& options = {});

/// Sets the facts of every tensor of a user's graph. Where lowering fails, it records why and carries on.
void infer_facts(ir::Graph& graph);

/// Emits again, at the cursor, the nodes of a lowered region that `wanted` needs. `mapping` must hold the parameters
/// that those read, and gains every value that is copied.
void replay(ir::Graph& target, const Tensors& wanted, ir::TensorMap& mapping);
/// The same for chosen nodes, in order. `mapping` must hold all else that they read.
void replay_nodes(ir::Graph& target, const ir::Nodes& nodes, ir::TensorMap& mapping);

}  // namespace regraft
