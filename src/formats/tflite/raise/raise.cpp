#include "formats/tflite/raise/raise.h"

#include <algorithm>

#include "formats/tflite/raise/precision.h"
#include "formats/tflite/raise/table.h"
#include "passes/layout.h"
#include "passes/lists.h"
#include "passes/pipeline.h"
#include "passes/simplify.h"

namespace regraft::tflite {
namespace {

using namespace ops;

/// Weights are constants here, and the runtime's fast kernels want them as they read them. A result with many more
/// elements than its operands, such as a broadcast, is left to the run.
Tensors fold_constants(const ir::Node& node) {
  if (node.def->kind == OpKind::structural || node.output_count() != 1 || !node.output()->type().is_static()) return {};
  std::vector<const Facts*> operands;
  int64_t elements = 0;
  for (const Tensor input : node.inputs()) {
    if (!input->known()) return {};
    operands.push_back(&input->facts());
    elements += input->known().size();
  }
  const Type& type = node.output()->type();
  constexpr int64_t kSmall = 1 << 14;
  constexpr int64_t kLevelsInByte = 4;
  if (element_count(type.static_shape()) > kSmall + kLevelsInByte * elements) return {};
  const std::vector<Array> values =
      node.def->kind == OpKind::view
          ? std::vector{operands[0]->known.reshaped(type.static_shape())}
          : node.graph().root().evaluator()->evaluate(*node.def, node.params, operands, {type});
  return values.empty() ? Tensors{} : Tensors{constant(node.graph().root(), values[0])};
}

/// A shape that is read from the inputs keeps no layer from being fused.
Tensors read_shape_from_inputs(const ir::Node& node) {
  if (!node.is(shape_of_op) || node.input(0)->producer().role == ir::Role::input) return {};
  const auto find = [&](const Dim& size) -> std::optional<Operand> {
    if (size.is_static()) return size.size();
    for (const Tensor input : node.graph().parameters()) {
      if (input->type().is_list() || !input.has_rank()) continue;
      const Dims& dims = input->type().dims();
      if (const auto axis = std::ranges::find(dims, size); axis != dims.end())
        return dim_of(input, axis - dims.begin());
    }
    return std::nullopt;
  };
  std::vector<Operand> sizes;
  for (const Dim& size : node.input(0)->type().dims()) {
    const std::optional<Operand> found = find(size);
    if (!found) return {};
    sizes.push_back(*found);
  }
  return {to_vector(node.graph().root(), Sizes(sizes))};
}

Pass folding(std::string_view name, Rewrite rewrite = {}) {
  return rewriting(name, [rewrite = std::move(rewrite)](const ir::Node& node) {
    const Tensors folded = node.is(shape_of_op) ? read_shape_from_inputs(node) : fold_constants(node);
    return folded.empty() && rewrite ? rewrite(node) : folded;
  });
}

bool lay_out_gelu(const ir::Node& node, Layouts& layouts) {
  if (!node.is(gelu_op)) return false;
  const Layout layout = layouts.layout_of(node.input(0));
  if (!layout.is_plain())
    layouts.place(node.output(), emit(gelu_op, {layouts.in_layout(node.input(0), layout)}, node.params), layout);
  return true;
}

}  // namespace

void raise_to_builtins(ir::Graph& lowered, const std::vector<Quantization>& inputs) {
  const auto emit_op = [](const CoreNode& n, std::string_view op, const Tensors& inputs, Attributes options) {
    return (n.node().def->kind == OpKind::elementwise ? broadcasting(op, inputs, n.type(), std::move(options))
                                                      : builtin(op, inputs, n.type(), std::move(options)));
  };
  Target target{"TFLite", kNumbers, emit_op};
  const Raiser early(target, {layer_raisings(), precision_raisings()});
  const Raiser fuser(target, {fusions()});
  const Raiser late(target, {array_raisings(), math_raisings()});
  const auto raise_rest = [&](const ir::Node& node) -> Tensors {
    if (late.covers(node)) return late(node);
    if (node.is(run_key_op)) unsupported("random numbers cannot be written for TFLite; make them an input");
    if (node.def->kind == OpKind::structural) return {};
    Tensors outputs = early(node);
    if (outputs.empty()) unsupported("the op {} cannot be written for TFLite", node.op);
    return outputs;
  };
  const Pipeline passes{
      folding("expand-recurrences",
              [](const ir::Node& node) { return node.is(recurrent_op) ? decompose(node) : Tensors{}; }),
      {"stack-lists", stack_lists},
      folding("widen-halves", widening_halves()),
      folding("raise-layers", [&](const ir::Node& node) { return late.covers(node) ? Tensors{} : early(node); }),
      {"layout", [](ir::Graph& graph) { assign_layouts(graph, lay_out_gelu); }},
      folding("simplify"),
      {"recognize-quantizers", [&](ir::Graph& graph) { recognize_quantizers(graph, inputs); }},
      folding("fuse", [&](const ir::Node& node) { return fuser.fuse(node); }),
      folding("raise", raise_rest),
  };
  run_passes(lowered, passes);
}

}  // namespace regraft::tflite
