#include "formats/onnx/raise/raise.h"

#include "formats/onnx/raise/control_flow.h"
#include "formats/onnx/raise/sequence.h"
#include "formats/onnx/raise/table.h"
#include "ir/order.h"
#include "ops/pooling.h"
#include "ops/state.h"
#include "passes/convolutions.h"
#include "passes/idioms.h"
#include "passes/layout_movement.h"
#include "passes/pipeline.h"
#include "passes/recognize.h"
#include "passes/recurrences.h"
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

void prepare_random_numbers(ir::Graph& graph, int opset) {
  const Tensor key = emit_many(graph, ops::run_key_op, {})[0];
  share_run_key(graph, key);
  // What differs from run to run anyway need not pay for exact bit operations.
  if (opset < kBitwiseSince && !key->users().empty()) simplify(graph, mix_by_arithmetic);
}

/// ONNX pools only with the channels first.
bool lay_out(const ir::Node& node, Layouts& layouts) {
  return node.is(ops::max_pool_op) || node.is(ops::max_pool_grad_op) || node.is(ops::avg_pool_op) ||
         node.is(ops::avg_pool_grad_op) || through_movement(node, layouts);
}

Raiser layer_raiser(Target& target) {
  return {target,
          {convolution_raisings(), layer_raisings(), pooling_raisings(), recurrent_raisings(), resampling_raisings(),
           slicing_raisings()}};
}

Raiser other_raiser(Target& target) {
  return {target,
          {effect_raisings(), elementwise_raisings(), fft_raisings(), indexing_raisings(), list_raisings(),
           math_raisings(), quantization_raisings(), reduction_raisings(), shape_raisings()}};
}

/// What a raising builds from core ops is simplified before it is raised in its turn.
Rewrite layers_or(const Raiser& layers, const Rewrite& others) {
  return [=](const ir::Node& node) -> Tensors {
    if (const Tensor simpler = apply_algebraic_rules(node)) return {simpler};
    return layers.covers(node) ? layers(node) : others(node);
  };
}

}  // namespace

Target target_at(int opset) {
  const auto emit = [](const CoreNode& n, std::string_view op, const Tensors& inputs, Attributes attrs) {
    return standard(op, inputs, n.type(), std::move(attrs));
  };
  return {"onnxruntime", kFloats, emit, opset};
}

void raise_layers(ir::Graph& graph, Target& target) {
  const Raiser layers = layer_raiser(target);
  const Raiser others = other_raiser(target);
  const Raiser fuser(target, {fusions()});
  const auto recognize = [&](const ir::Node& node) {
    const bool has_row = layers.covers(node) || others.covers(node);
    return has_row || !node.def->decompose ? recognize_composite(node) : decompose(node);
  };
  const Pipeline passes{
      {"drop-checks", drop_checks},
      rewriting("recognize", recognize),
      rewriting("recognize-recurrences",
                [&](const ir::Node& node) { return recognize_recurrence(node, target.opset >= 11); }),
      rewriting("absorb-padding", absorb_padding),
      rewriting("shorten-idioms", shorten_idioms),
      {"layout", [](ir::Graph& lowered) { assign_layouts(lowered, lay_out); }},
      rewriting("simplify"),
      rewriting("raise-layers", layers_or(layers, [&](const ir::Node& node) { return fuser.fuse(node); })),
  };
  run_passes(graph, passes);
}

void raise_the_rest(ir::Graph& graph, Target& target) {
  const Pipeline passes{
      {"drop-checks", drop_checks},
      {"share-run-key", [&](ir::Graph& lowered) { prepare_random_numbers(lowered, target.opset); }},
      {"lighten-lists", [&](ir::Graph& lowered) { lighten_lists(lowered, target); }},
      {"count-iterations", count_iterations},
      rewriting("raise", layers_or(layer_raiser(target), other_raiser(target))),
  };
  run_passes(graph, passes);
  // No pass, as the results of a Loop do not line up with those of its body, and so cannot be verified.
  raise_control_flow(graph, target);
}

}  // namespace regraft::onnx
