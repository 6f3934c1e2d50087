#include "verify/observe.h"

#include <algorithm>
#include <unordered_set>

#include "api/function.h"
#include "api/named.h"
#include "ir/lookup.h"
#include "ir/order.h"
#include "ops/state.h"
#include "regraft/message.h"

namespace regraft::diffing {
namespace {

/// As a run would see the graph: a TF1 loop has become one node, which hides the tensors inside.
std::shared_ptr<ir::Graph> structured(const Graph& graph, const Tensors& fetches, const Feeds& feeds) {
  std::shared_ptr<ir::Graph> snapshot = ir::snapshot(*graph.operator->(), keys_of(feeds), fetches, {});
  restructure(*snapshot);
  return snapshot;
}

/// A tensor on the way into a TF1 loop or branch may have no single value, so a dialect puts a check in its place.
Tensors unguarded(const Graph& graph, const Tensors& tensors, const Feeds& feeds) {
  const std::shared_ptr<ir::Graph> snapshot = structured(graph, tensors, feeds);
  Tensors kept;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (snapshot->results()[i]->source) kept.push_back(tensors[i]);
  }
  return kept;
}

/// The graph's own types will not do, as they are unknown behind an input of unknown rank.
std::shared_ptr<ir::Graph> lowered_for(const Graph& graph, const Tensors& tensors, const Feeds& feeds) {
  std::vector<Facts> given;
  for (const auto& [tensor, array] : feeds) {
    Facts& facts = given.emplace_back();
    facts.known = conform(array, ir::expected_type(tensor), "the feed for " + quote(tensor.name()));
    facts.type = Type::of(facts.known);
  }
  return lower(*structured(graph, tensors, feeds), given, {}).graph;
}

/// Puts back what the variables held when it was made.
class SavedVariables {
 public:
  explicit SavedVariables(const Graph& graph) {
    for (const ir::Node* node : graph->nodes()) {
      if (node->cell) values_.emplace_back(node->cell.get(), node->cell->read());
    }
  }
  SavedVariables(const SavedVariables&) = delete;
  SavedVariables& operator=(const SavedVariables&) = delete;
  ~SavedVariables() {
    for (const auto& [cell, before] : values_) {
      if (cell->read().data() != before.data()) cell->write(before);
    }
  }

 private:
  std::vector<std::pair<Cell*, Array>> values_;
};

}  // namespace

Tensors upstream(const Graph& graph, const Tensors& roots, const Feeds& feeds) {
  const std::shared_ptr<ir::Graph> snapshot = structured(graph, roots, feeds);
  Tensors tensors;
  std::unordered_set<Tensor> listed;
  const auto list = [&](Tensor tensor) {
    if (tensor && listed.insert(tensor).second) tensors.push_back(tensor);
  };
  for (const ir::Node* node : ir::live_nodes(*snapshot)) {
    for (const Tensor output : node->outputs()) {
      if (!output->users().empty()) list(output->source);
    }
  }
  for (const Tensor root : roots) list(root);
  return tensors;
}

Tensors fetchable(const Graph& graph, const Tensors& candidates, const Feeds& feeds) {
  const Tensors tensors = unguarded(graph, candidates, feeds);
  const std::shared_ptr<ir::Graph> lowered = lowered_for(graph, tensors, feeds);
  Tensors kept;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Tensor result = lowered->results()[i];
    if (result && !result->type().is_list() && size_of(result->type().dtype) > 0) kept.push_back(tensors[i]);
  }
  return kept;
}

bool changes_variables(const Graph& graph, const Tensors& tensors, const Feeds& feeds) {
  return std::ranges::any_of(lowered_for(graph, tensors, feeds)->exit().control_inputs(),
                             [](const ir::Node* effect) { return effect->is(ops::assign_op); });
}

std::vector<Array> observe(const Graph& graph, const Tensors& tensors, const Feeds& feeds, int calls) {
  const SavedVariables saved(graph);
  // Not through the graph's cache, since an edit may be under way.
  const Function function = graph.compile({tensors.begin(), tensors.end()}, keys_of(feeds));
  for (int call = 1; call < calls; ++call) function(values_of(feeds));
  return function(values_of(feeds));
}

}  // namespace regraft::diffing
