#include "api/diff/observe.h"

#include <unordered_set>

#include "api/function.h"
#include "api/named.h"
#include "array/fail.h"
#include "graph/lookup.h"
#include "graph/order.h"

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
  // The graph's own types will not do, as they are unknown behind an input of unknown rank.
  std::vector<Facts> given;
  for (const auto& [tensor, array] : feeds) {
    Facts& facts = given.emplace_back();
    facts.known = conform(array, ir::expected_type(tensor), "the feed for " + quote(tensor.name()));
    facts.type = Type::of(facts.known);
  }
  const Lowered lowered = lower(*structured(graph, tensors, feeds), given, {});
  Tensors kept;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Tensor result = lowered.graph->results()[i];
    if (result && !result->type().is_list() && size_of(result->type().dtype) > 0) kept.push_back(tensors[i]);
  }
  return kept;
}

std::vector<Array> observe(const Graph& graph, const Tensors& tensors, const Feeds& feeds) {
  std::vector<std::pair<Cell*, Array>> stored;
  for (const ir::Node* node : graph->nodes()) {
    if (node->cell) stored.emplace_back(node->cell.get(), node->cell->read());
  }
  std::vector<Array> values = graph.run({tensors.begin(), tensors.end()}, feeds);
  for (const auto& [cell, before] : stored) {
    if (cell->read().data() != before.data()) cell->write(before);
  }
  return values;
}

}  // namespace regraft::diffing
