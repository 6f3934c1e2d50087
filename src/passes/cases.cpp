#include "passes/cases.h"

#include "passes/pipeline.h"

namespace regraft {

Tensors CaseLowering::build(const ir::Node& node, const Tensors& inputs) {
  // The nodes of a region have their own cases, and a derivative reads more than its inputs.
  if (!node.regions.empty() || (node.def && node.def->is_target)) return Lowering::build(node, inputs);
  const auto build_case = [&](const Tensors& given) { return Lowering::build(node, given); };
  return ops::build_by_cases(graph(), inputs, build_case, coincidences_);
}

std::shared_ptr<ir::Graph> lower_by_cases(const ir::Graph& snapshot, const std::vector<Facts>& feeds,
                                          const LowerOptions& options, ops::Coincidences coincidences) {
  auto graph = std::make_shared<ir::Graph>(snapshot.evaluator(), ir::Graph::Stage::lowered);
  for (const Facts& facts : feeds) graph->add_parameter(facts);
  CaseLowering lowering(*graph, options, coincidences);
  const auto fill = [&](ir::Graph& empty) {
    for (const Tensor result : lowering.inline_region(snapshot, empty.parameters())) empty.exit().add_input(result);
  };
  run_passes(*graph, {{"lower", fill}});
  return graph;
}

}  // namespace regraft
