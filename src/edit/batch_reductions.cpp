#include "edit/batch_reductions.h"

#include <algorithm>

#include "autodiff/dependence.h"
#include "ir/copy.h"
#include "passes/lower.h"
#include "regraft/inspect.h"
#include "regraft/named.h"

namespace regraft {
namespace {

/// The graph of one output in core ops, or null if it cannot be lowered.
std::shared_ptr<ir::Graph> lowered_output(const Graph& graph, Tensor output) {
  const Tensors inputs = values_of(graph.inputs());
  std::vector<Facts> facts;
  for (const Tensor input : inputs) facts.push_back(facts_for(input->declared));
  try {
    const std::shared_ptr<ir::Graph> snapshot = ir::snapshot(*graph.operator->(), inputs, {output}, {});
    restructure(*snapshot);
    return lower(*snapshot, facts).graph;
  } catch (const Error&) {
    return nullptr;
  }
}

}  // namespace

Error mixing_error(const std::string& output, const std::string& where) {
  return {Error::Kind::invalid, text("the output {} would mix the examples of a batch{}; run the model on batches of "
                                     "its own size, or export it again with a dynamic batch",
                                     quote(output), where)};
}

void refuse_reductions_over(const Dim& batch, const Graph& graph) {
  const auto is_batched = [&](Tensor x) {
    const auto has_batch = [&](const Dim& size) { return !size.is_static() && size / batch * batch == size; };
    return x.has_rank() && std::ranges::any_of(x->type().dims(), has_batch);
  };
  // Sizes that only a run will tell may hold the batch too.
  const auto is_reduced = [](Tensor x) { return is_float(x.dtype()) && x->type().is_static(); };
  for (const auto& [name, output] : graph.outputs()) {
    const std::shared_ptr<ir::Graph> lowered = lowered_output(graph, output);
    if (!lowered || !lowered->results()[0]) continue;
    const ir::Nodes nodes = ancestors_of(lowered->results());
    TensorSet needed{lowered->results()[0]};
    spread_backwards(nodes, needed, Edges::elements);
    for (const ir::Node* node : nodes) {
      if (node->def->kind == OpKind::structural || !needed.contains(node->output())) continue;
      if (is_reduced(node->output()) && std::ranges::any_of(node->inputs(), is_batched))
        throw mixing_error(name, ", in " + node->describe());
    }
  }
}

}  // namespace regraft
