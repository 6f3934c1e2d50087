#include "passes/loops.h"

#include <algorithm>

#include "ir/copy.h"
#include "ir/order.h"
#include "ops/control_flow.h"
#include "ops/reduction.h"
#include "ops/shape.h"

namespace regraft {
namespace {

using namespace ops;

/// A loop of no iterations must not fail on what it never computes, such as an index that is out of range.
bool cannot_fail(const ir::Node& node) {
  if (node.is(transpose_op) || node.is(shape_of_op) || node.is(sum_op)) return true;
  if (node.def->kind == OpKind::structural || node.output_count() != 1) return false;
  // Integers may be indices or sizes, unless the op only computes on them.
  return std::ranges::all_of(node.inputs(), [&](Tensor input) {
    return input->type().is_static() && (!is_integer(input.dtype()) || node.def->kind == OpKind::elementwise ||
                                         (input->known() && node.def->kind == OpKind::view));
  });
}

void hoist_out_of(ir::Node& loop) {
  ir::Graph& body = loop.region();
  ir::TensorMap outside;
  for (int back = 1; back <= loop.captures; ++back)
    outside[body.parameters().end()[-back]] = loop.inputs().end()[-back];
  const auto is_invariant = [&](Tensor value) { return outside.contains(value) || value->produced_by(constant_op); };
  const CursorScope beside(loop);
  for (const ir::Node* node : ir::live_nodes(body)) {
    if (node->inputs().empty() || !std::ranges::all_of(node->inputs(), is_invariant) || !cannot_fail(*node)) continue;
    Tensors inputs;
    for (const Tensor input : node->inputs())
      inputs.push_back(outside.contains(input) ? outside[input] : constant(loop.graph(), input->known()));
    ir::Node& hoisted = emit_typed(loop.graph(), *node, inputs, {node->output()->facts()});
    hoisted.origin = node->origin;
    const Tensor parameter = body.add_parameter(hoisted.output()->facts());
    loop.add_input(outside[parameter] = hoisted.output());
    ++loop.captures;
    ir::replace_uses(node->output(), parameter);
  }
}

}  // namespace

void hoist_invariants(ir::Graph& graph) {
  for (ir::Node* node : graph.nodes()) {
    for (const ir::Region& region : node->regions) hoist_invariants(*region.graph);
    if (node->is(while_op)) hoist_out_of(*node);
  }
}

void read_variables_in_regions(ir::Graph& graph) {
  for (const ir::Node* owner : graph.nodes()) {
    for (const auto& [name, region] : owner->regions) {
      const CursorScope inside(*region, {region.get(), owner->origin, 0});
      for (int back = 1; back <= owner->captures; ++back) {
        if (const ir::Node* variable = owner->inputs().end()[-back]->produced_by(variable_op)) {
          ir::replace_uses(region->parameters().end()[-back], emit_stored(*region, variable->cell, variable->role));
        }
      }
      read_variables_in_regions(*region);
    }
  }
}

}  // namespace regraft
