#pragma once

#include <memory>
#include <vector>

#include "ops/lowering.h"

// From a user's graph to core ops alone, with every Gradient node expanded.
namespace regraft {

/// Lets each dialect turn a snapshot into acyclic data flow. Call it once, before `lower`.
void restructure(ir::Graph& snapshot);

struct Lowered {
  std::shared_ptr<ir::Graph> graph;
  ConstantVersions constants;
};

/// `feeds` says what is known of each parameter of the snapshot.
Lowered lower(const ir::Graph& snapshot, const std::vector<Facts>& feeds, const LowerOptions& options = {});

/// Sets the facts of every tensor of a user's graph. Where lowering fails, it records why and carries on.
void infer_facts(ir::Graph& graph);

}  // namespace regraft
