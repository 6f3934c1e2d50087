#include "autodiff/dependence.h"

#include <algorithm>

#include "ir/order.h"
#include "ops/control_flow.h"
#include "ops/list.h"
#include "ops/shape.h"

namespace regraft {
namespace {

void insert_flagged(const Tensors& tensors, const Mask& mask, TensorSet& set) {
  for (size_t i = 0; i < mask.size(); ++i) {
    if (mask[i]) set.insert(tensors[i]);
  }
}

/// ORs `from` into `into`, starting at `offset` and as far as both go. Returns whether that changed anything.
bool merge(Mask& into, const Mask& from, size_t offset = 0) {
  const Mask before = into;
  for (size_t i = 0; i < from.size() && offset + i < into.size(); ++i) into[offset + i] = into[offset + i] || from[i];
  return into != before;
}

Mask only_floats(const Tensors& tensors, Mask mask) {
  for (size_t i = 0; i < mask.size(); ++i) mask[i] = mask[i] && is_inexact(tensors[i].dtype());
  return mask;
}

Mask needed_parameters(const ir::Graph& region, const Mask& results, Edges edges) {
  TensorSet needed;
  insert_flagged(region.results(), results, needed);
  spread_backwards(ir::live_nodes(region), needed, edges);
  return mask_of(region.parameters(), needed);
}

Mask affected_results(const ir::Graph& region, const Mask& parameters) {
  TensorSet affected;
  insert_flagged(region.parameters(), parameters, affected);
  spread_forwards(ir::live_nodes(region), affected);
  return mask_of(region.results(), affected);
}

}  // namespace

Mask mask_of(const Tensors& tensors, const TensorSet& flagged) {
  Mask mask;
  for (const Tensor tensor : tensors) mask.push_back(flagged.contains(tensor));
  return mask;
}

bool any(const Mask& mask) { return std::find(mask.begin(), mask.end(), true) != mask.end(); }

std::vector<size_t> flagged_by_both(const Mask& a, const Mask& b, size_t first, size_t end) {
  std::vector<size_t> positions;
  for (size_t i = first; i < end; ++i) {
    if (a[i] && b[i]) positions.push_back(i);
  }
  return positions;
}

Mask needed_inputs(const ir::Node& node, const Mask& outputs, Edges edges) {
  Mask inputs(node.inputs().size());
  if (edges == Edges::elements && (node.is(ops::shape_of_op) || node.is(ops::list_size_op))) return inputs;
  const bool any_edge = edges != Edges::differentiable;
  if (node.is(ops::while_op)) {
    Mask results = outputs;
    results[0] = any_edge;
    do {
      inputs = needed_parameters(node.region(), results, edges);
    } while (merge(results, inputs));
    merge(inputs, results);
  } else if (node.is(ops::if_op)) {
    inputs[0] = true;
    for (const ir::Region& branch : node.regions) merge(inputs, needed_parameters(*branch.graph, outputs, edges), 1);
  } else if (node.is(ops::identity_op)) {
    inputs = outputs;
  } else {
    for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = any_edge || node.def->differentiable.contains(i);
  }
  return any_edge ? inputs : only_floats(node.inputs(), inputs);
}

Mask affected_outputs(const ir::Node& node, const Mask& inputs) {
  Mask outputs(node.output_count());
  if (node.is(ops::while_op)) {
    Mask parameters = inputs;
    while (merge(parameters, affected_results(node.region(), parameters))) {
    }
    merge(outputs, parameters);
  } else if (node.is(ops::if_op)) {
    const Mask captures(inputs.begin() + 1, inputs.end());
    for (const ir::Region& branch : node.regions) merge(outputs, affected_results(*branch.graph, captures));
  } else if (node.is(ops::identity_op)) {
    outputs = inputs;
  } else {
    bool affected = false;
    for (size_t i = 0; i < inputs.size(); ++i) affected |= inputs[i] && node.def->differentiable.contains(i);
    outputs.assign(outputs.size(), affected);
  }
  return only_floats(node.outputs(), outputs);
}

void spread_forwards(const ir::Nodes& nodes, TensorSet& affected) {
  for (const ir::Node* node : nodes) {
    const Mask inputs = mask_of(node->inputs(), affected);
    if (any(inputs)) insert_flagged(node->outputs(), affected_outputs(*node, inputs), affected);
  }
}

void spread_backwards(const ir::Nodes& nodes, TensorSet& needed, Edges edges) {
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    const Mask outputs = mask_of((*node)->outputs(), needed);
    const bool has_effect = edges == Edges::all && !(*node)->control_users().empty();
    if (any(outputs) || has_effect) insert_flagged((*node)->inputs(), needed_inputs(**node, outputs, edges), needed);
  }
}

}  // namespace regraft
