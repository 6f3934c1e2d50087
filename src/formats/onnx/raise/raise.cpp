#include "formats/onnx/raise/raise.h"

#include "formats/onnx/raise/control_flow.h"
#include "formats/onnx/raise/sequence.h"
#include "formats/onnx/raise/table.h"
#include "ir/order.h"
#include "ops/pooling.h"
#include "ops/state.h"
#include "passes/layout_movement.h"
#include "passes/recognize.h"
#include "passes/simplify.h"

namespace regraft::onnx {
namespace {

/// ONNX has no assertions, so the checks that lowering added are left out.
void drop_checks(ir::Graph& graph) {
  graph.exit().clear_control_inputs();
  for (const ir::Node* node : ir::live_nodes(graph)) {
    for (const ir::Region& region : node->regions) drop_checks(*region.graph);
  }
}

/// A run has one key, but each node that stands for it would draw its own. So regions capture the outermost one.
void share_run_key(ir::Graph& graph, const std::function<Tensor()>& key_here) {
  for (ir::Node* node : ir::live_nodes(graph)) {
    if (node->is(ops::run_key_op)) ir::replace_uses(node->output(), key_here());
    Tensor outer;
    const auto capture = [&] {
      outer = key_here();
      node->add_input(outer);
      ++node->captures;
      for (const ir::Region& region : node->regions) region.graph->add_parameter(outer->facts());
    };
    for (const ir::Region& region : node->regions) {
      share_run_key(*region.graph, [&] {
        if (!outer) capture();
        return region.graph->parameters().back();
      });
    }
  }
}

Tensors keep_composites_with_rows(const ir::Node& node) {
  return has_raising(*node.def) || !node.def->decompose ? recognize_composite(node) : decompose(node);
}

/// ONNX pools only with the channels first.
bool lay_out(const ir::Node& node, Layouts& layouts) {
  return node.is(ops::max_pool_op) || node.is(ops::max_pool_grad_op) || node.is(ops::avg_pool_op) ||
         node.is(ops::avg_pool_grad_op) || through_movement(node, layouts);
}

void raise(ir::Graph& graph, int opset, Round round) {
  simplify(graph, [&](const ir::Node& node) -> Tensors {
    // What a raising builds from core ops is simplified before it is raised in its turn.
    if (const Tensor simpler = apply_algebraic_rules(node)) return {simpler};
    const size_t first_new = node.graph().id_limit();
    Tensors raised = raise_node(CoreNode(node, opset), round);
    for (size_t i = 0; i < raised.size(); ++i) {
      const bool is_new = static_cast<size_t>(raised[i]->producer().id()) >= first_new;
      if (is_new && !raised[i]->known()) raised[i]->set_facts(node.output(i)->facts());
    }
    return raised;
  });
}

}  // namespace

void raise_layers(ir::Graph& graph, int opset) {
  drop_checks(graph);
  simplify(graph, keep_composites_with_rows);
  assign_layouts(graph, lay_out);
  simplify(graph);
  raise(graph, opset, Round::first);
}

void raise_the_rest(ir::Graph& graph, int opset) {
  drop_checks(graph);
  const Tensor key = emit_many(graph, ops::run_key_op, {})[0];
  share_run_key(graph, [&] { return key; });
  lighten_lists(graph, opset);
  count_iterations(graph);
  raise(graph, opset, Round::all);
  raise_control_flow(graph, opset);
}

}  // namespace regraft::onnx
