#include "train/preview.h"

#include "api/named.h"
#include "api/training.h"
#include "ir/emit.h"
#include "passes/lower.h"

namespace regraft::train {

std::shared_ptr<ir::Graph> preview(const ir::Graph& graph, const Tensors& tensors, const ir::Nodes& targets,
                                   bool training) {
  ir::Nodes roots = targets;
  for (const Tensor tensor : tensors) roots.push_back(&tensor->producer());
  const Tensors inputs = values_of(inputs_needed_by(graph, roots));
  std::vector<Facts> facts;
  for (const Tensor input : inputs) facts.push_back(facts_for(input->declared));
  try {
    const RunSnapshot run = snapshot_run(graph, inputs, tensors, targets, training);
    return lower(*run.graph, facts, {.training = run.training}).graph;
  } catch (const Error&) {
    return nullptr;
  }
}

}  // namespace regraft::train
