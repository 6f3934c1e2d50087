// Finds the chains of elementwise ops that have a loop of their own.
#include "backends/cpu/elementwise/element_loops.h"
#include "backends/cpu/kernels.h"
#include "ops/elementwise.h"
#include "passes/activations.h"
#include "passes/patterns.h"

namespace regraft::cpu {
namespace {

using namespace ops;

/// The node that makes the first operand of `reader`, if it is such an op and has no other reader.
const ir::Node* step_before(const ir::Node* reader, const OpDef& op) {
  return reader && reader->input(0)->users().size() == 1 ? reader->input(0)->produced_by(op) : nullptr;
}

Tensor fuse_requantize(const ir::Node& node) {
  if (!node.is(multiply_op)) return {};
  const ir::Node* centred = step_before(&node, subtract_op);
  const ir::Node* levels = step_before(step_before(centred ? centred : &node, cast_op), cast_op);
  const ir::Node* bounded = step_before(levels, clip_op);
  const ir::Node* shifted = centred ? step_before(bounded, add_op) : bounded;
  const ir::Node* scaled = step_before(step_before(shifted, round_op), divide_op);
  if (!scaled || scaled->output().dtype() != DType::float32 || scaled->input(1) != node.input(1) ||
      (centred && centred->input(1) != shifted->input(1)) || !same_shape(scaled->input(0), node.output()))
    return {};
  const DType dtype = levels->output().dtype();
  const double lowest = dtype == DType::int8 ? -128 : 0;
  if ((dtype != DType::int8 && dtype != DType::uint8) || number_in(bounded->input(1)) != lowest ||
      number_in(bounded->input(2)) != lowest + 255)
    return {};
  const Tensor zero_point = centred ? centred->input(1) : constant(node.graph().root(), Array::scalar(0.0F));
  return emit(requantize_op, {scaled->input(0), node.input(1), zero_point, bounded->input(1)});
}

}  // namespace

Tensor fuse_formula(const ir::Node& node) {
  if (node.def->kind != OpKind::elementwise || node.output().dtype() != DType::float32) return {};
  if (const Tensor x = match_silu(node)) return emit(silu_op, {x});
  if (const Tensor x = match_hard_swish(node)) return emit(hard_swish_op, {x});
  const auto [x, approximate] = match_gelu(node);
  return x ? emit(approximate ? gelu_tanh_op : gelu_erf_op, {x}) : fuse_requantize(node);
}

Tensors fuse_comparison(const ir::Node& node) {
  if (!node.is(where_op) || !vector_loop(select_less_op, node.output().dtype())) return {};
  const ir::Node& test = node.input(0)->producer();

  // A mask that others read, or a small one that is broadcast, is worth making once.
  if (node.input(0)->users().size() > 1 || !same_shape(node.input(0), node.output())) return {};
  if (test.is(and_op)) return {where(test.input(0), where(test.input(1), node.input(1), node.input(2)), node.input(2))};
  if ((!test.is(less_op) && !test.is(less_equal_op)) || test.input(0).dtype() != node.output().dtype()) return {};
  return {emit(test.is(less_op) ? select_less_op : select_less_equal_op,
               {test.input(0), test.input(1), node.input(1), node.input(2)})};
}

}  // namespace regraft::cpu
