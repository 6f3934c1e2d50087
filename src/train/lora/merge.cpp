// Moving adapters into the weights of their layers.
#include <algorithm>
#include <cmath>

#include "autodiff/widen.h"
#include "ir/order.h"
#include "train/lora/adapter.h"
#include "train/lora/weight_writer.h"

namespace regraft::lora {
namespace {

void remove_detours(const Adapters::Impl& state, Transaction& edit) {
  for (const Detour& detour : state.detours) {
    const ir::Node& node = detour.adapted->producer();
    if (node.removed() || (detour.reader && detour.reader->input(detour.slot) != detour.adapted))
      fail("cannot merge: {} has been edited out of the graph", quote(node.name()));
    if (detour.reader) {
      edit.set_input(*detour.reader, detour.slot, node.input(0));
    } else {
      edit.reroute(detour.adapted, node.input(0));
    }
  }
}

/// The adapters, the steps that train them, and the state of those.
ir::Nodes find_dependents(const Adapters::Impl& state) {
  std::vector<Fetch> seeds;
  for (ir::Node* node : state.nodes) {
    if (!node->removed()) seeds.emplace_back(Node(node));
  }
  ir::Nodes found;
  for (const Node node : forward_walk(seeds, {.control_edges = true, .bodies = false}))
    found.push_back(node.operator->());
  const NodeSet dependents(found.begin(), found.end());
  for (const auto& [name, output] : state.graph.outputs()) {
    if (dependents.contains(&output->producer()))
      fail("cannot merge: the output {} is computed from the adapters themselves; remove it first", quote(name));
  }

  NodeSet bookkeeping;
  const auto is_bookkeeping = [&](const ir::Node* node) { return bookkeeping.contains(node); };
  for (ir::Node* node : ir::ancestors(ir::Nodes(found))) {
    const bool is_newer = node->id() > state.nodes.back()->id();
    const bool is_own = node->op == kFloat32Derivatives || std::ranges::all_of(ir::predecessors(*node), is_bookkeeping);
    if (!is_newer || !is_own || node->role == ir::Role::input || node->role == ir::Role::weight) continue;
    bookkeeping.insert(node);
    found.push_back(node);
  }
  return found;
}

}  // namespace

void Adapters::merge(bool quantize) {
  check_present(*impl_);
  const Graph& graph = impl_->graph;
  Transaction edit(*graph.operator->());
  remove_detours(*impl_, edit);
  WeightWriter writer(graph, edit, find_dependents(*impl_));
  const std::vector<LinearCall> all = find_linear_calls(graph);
  for (const Adapter& adapter : impl_->adapters) {
    for (const Calls& calls : grouped_by_weights(calls_of(adapter.layer, all))) {
      const Array merged = evaluate(graph, [&] { return merged_weights(adapter, *calls[0]); });
      if (!std::ranges::all_of(merged.to_doubles(), [](double value) { return std::isfinite(value); }))
        fail("cannot merge: the weights of the layer {} would not be finite", quote(adapter.layer));
      writer.store(merged, calls, quantize);
    }
  }
  writer.commit("cannot merge the adapters");
}

}  // namespace regraft::lora
