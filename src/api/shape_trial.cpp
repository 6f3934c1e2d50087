// Asking the ops' own rules about sizes, with nothing computed.
#include <algorithm>
#include <unordered_set>

#include "ir/assumptions.h"
#include "ir/emit.h"
#include "passes/lower.h"
#include "regraft/inspect.h"
#include "regraft/named.h"

namespace regraft {
namespace {

/// A longer constant is data, and no shape.
constexpr int64_t kLongestShape = 8;

class TrialLowering : public Lowering {
 public:
  TrialLowering(ir::Graph& scratch, ShapeTrial& trial) : Lowering(scratch), trial_(trial) {}

 private:
  Tensors build(const ir::Node& node, const Tensors& inputs) override {
    try {
      Tensors outputs = Lowering::build(node, inputs);
      if (node.graph().stage() == ir::Graph::Stage::source && passed_.insert(&node).second) ++trial_.nodes_passed;
      trial_.clues.clear();
      return outputs;
    } catch (const Error&) {
      // The innermost node comes first, and is the one that knows.
      if (trial_.clues.empty()) std::ranges::for_each(inputs, [&](Tensor input) { note_sizes(input); });
      throw;
    }
  }

  void note_sizes(Tensor operand) {
    if (!operand) return;
    const Array known = operand->known();
    if (known && is_integer(known.dtype()) && known.size() <= kLongestShape) {
      const Array sizes = known.cast(DType::int64);
      trial_.clues.emplace_back(sizes.values<int64_t>().begin(), sizes.values<int64_t>().end());
    } else if (operand->type().is_static()) {
      trial_.clues.push_back(operand->type().static_shape());
    }
  }

  ShapeTrial& trial_;
  /// The body of a loop is lowered several times.
  std::unordered_set<const ir::Node*> passed_;
};

}  // namespace

ShapeTrial try_shapes(const Graph& graph, const Tensors& outputs, const Feeds& feeds,
                      const std::vector<std::pair<Tensor, Dims>>& shapes) {
  ShapeTrial trial;
  Assumptions assumptions;
  try {
    Tensors inputs = keys_of(feeds);
    for (const auto& [input, dims] : shapes) inputs.push_back(input);
    const std::shared_ptr<ir::Graph> snapshot = ir::snapshot(*graph.operator->(), inputs, outputs, {});
    restructure(*snapshot);
    ir::Graph scratch(graph->evaluator(), ir::Graph::Stage::lowered);
    for (const auto& [input, array] : feeds) {
      // A flag or a rate may choose a branch.
      const bool is_small = array.size() <= kLongestShape;
      scratch.add_parameter({Type::of(input.dtype(), array.shape()), is_small ? array.cast(input.dtype()) : Array()});
    }
    for (const auto& [input, dims] : shapes) scratch.add_parameter(facts_for({input.dtype(), dims}));
    const AssumptionScope gathered(assumptions);
    TrialLowering(scratch, trial).inline_region(*snapshot, scratch.parameters());
  } catch (const Error& error) {
    // Any other fault is for a run to report, or one that a run does not have.
    trial.is_refused = error.kind() == Error::Kind::invalid;
  }
  for (auto [open, fixed] : assumptions.equalities) {
    if (open.is_static()) std::swap(open, fixed);
    if (const auto name = open.name(); name && fixed.is_static() && fixed.size() > 0)
      trial.demanded.emplace(*name, fixed.size());
  }
  return trial;
}

}  // namespace regraft
