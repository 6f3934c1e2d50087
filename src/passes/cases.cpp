#include "passes/cases.h"

#include <algorithm>

#include "base/save_and_restore.h"
#include "passes/pipeline.h"

namespace regraft {
namespace {

/// Whether it is the same in every run. The value of a list is never known, so what it is made of has to be.
bool is_settled(Tensor x) {
  if (!x || x->known()) return true;
  const ir::Node& maker = x->producer();
  const auto is_known = [](Tensor input) { return input && input->known(); };
  return x->type().is_list() && !maker.inputs().empty() && std::ranges::all_of(maker.inputs(), is_known);
}

}  // namespace

Tensors CaseLowering::build(const ir::Node& node, const Tensors& inputs) {
  // A derivative reads more than its inputs.
  if (is_plain_ || (node.def && node.def->is_target)) return Lowering::build(node, inputs);
  if (!node.regions.empty()) {
    // Its nodes have their own cases. Those would keep a loop over constants that changes a rank from being unrolled.
    const SaveAndRestore plain(is_plain_, !inputs.empty() && std::ranges::all_of(inputs, is_settled));
    return Lowering::build(node, inputs);
  }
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
