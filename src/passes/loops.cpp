#include "passes/loops.h"

#include <algorithm>

#include "ir/copy.h"
#include "ir/order.h"
#include "ops/all.h"
#include "passes/patterns.h"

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

/// The `a.T @ b`, if all that a loop does with a variable is to add that.
const ir::Node* product_added_to(const ir::Graph& body, size_t variable) {
  const Tensor total = body.parameters()[variable];
  const ir::Node* sum = body.results()[variable]->produced_by(add_op);
  if (!sum || total->users() != std::vector{&sum->output()->producer()} || sum->output()->users().size() > 1)
    return nullptr;
  const ir::Node* product = sum->input(sum->input(0) == total ? 1 : 0)->produced_by(matmul_op);
  const bool is_plain = product && product->params.as<Matmul>() == Matmul{.transpose_a = true} &&
                        product->output()->users().size() == 1 && all_static(product->inputs());
  return is_plain && total.rank() == 2 && same_shape(total, product->output()) ? product : nullptr;
}

void batch_outer_product(ir::Node& loop, size_t variable) {
  constexpr int64_t kBatchRows = 64;
  constexpr int64_t kMostRows = 16;
  constexpr int64_t kLeastElements = 1 << 15;
  ir::Graph& body = loop.region();
  const ir::Node* product = product_added_to(body, variable);
  const int64_t rows = product ? product->input(0)->type().dim(0).size() : 0;
  if (rows == 0 || rows > kMostRows || product->output()->type().element_count().size() < kLeastElements) return;
  const int64_t slots = kBatchRows / rows;
  const auto plus_product = [](Tensor total, Tensor a, Tensor b) {
    return total + matrix_product(merge_axes(a, 0, 2), merge_axes(b, 0, 2), {.transpose_a = true});
  };

  const CursorScope beside(loop);
  Tensors filled;
  Tensors left_over;
  const auto slot = [&] { return fmod(body.parameters()[0], slots); };
  for (const Tensor operand : product->inputs()) {
    const Tensor empty = full(loop.graph().root(), {slots, rows, operand->type().dim(1).size()}, 0, operand.dtype());
    const Tensor last = add_loop_variable(loop, empty, empty->type(), [&](Tensor buffer) {
      return filled.emplace_back(put(buffer, slot(), operand, 0, Combine::replace));
    });
    left_over.push_back(where(iota_along(last, 0) < fmod(loop.output(0), slots), last, 0));
  }
  {
    const CursorScope inside(body, {&body, loop.origin});
    const Tensor total = body.parameters()[variable];
    const auto flush = [&] { return Tensors{plus_product(total, filled[0], filled[1])}; };
    body.exit().set_input(variable, cond(equal(slot(), slots - 1), flush, [&] { return Tensors{total}; })[0]);
  }
  const Tensor partial = loop.output(variable);
  const Tensor whole = plus_product(partial, left_over[0], left_over[1]);
  ir::replace_uses(partial, whole);
  whole->producer().set_input(0, partial);
}

}  // namespace

void batch_outer_products(ir::Graph& graph) {
  for (ir::Node* node : graph.nodes()) {
    for (const ir::Region& region : node->regions) batch_outer_products(*region.graph);
    for (size_t i = 1; node->is(while_op) && i < node->output_count(); ++i) batch_outer_product(*node, i);
  }
}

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
