#include "formats/complex_pairs.h"

#include <algorithm>
#include <unordered_set>

#include "ir/order.h"
#include "ops/all.h"

namespace regraft {
namespace {

using namespace ops;

/// Returns whether the tensor was complex.
bool retype_as_pairs(Tensor x) {
  Facts facts = x->facts();
  if (!is_complex(facts.type.dtype)) return false;
  facts.type.dtype = real_dtype(facts.type.dtype);
  if (facts.type.shape) facts.type.shape->push_back(2);
  if (facts.known) facts.known = facts.known.view_as_real();
  if (const auto& cell = x->producer().cell) cell->write(cell->read().view_as_real());
  x->declared = facts.type;
  x->set_facts(std::move(facts));
  return true;
}

}  // namespace

bool has_complex_values(const ir::Graph& graph) {
  return std::ranges::any_of(graph.nodes(), [](const ir::Node* node) {
    return std::ranges::any_of(node->outputs(), is_complex, &Tensor::dtype);
  });
}

void complex_to_pairs(ir::Graph& lowered) {
  std::unordered_set<Tensor> pairs;
  for (const ir::Node* node : lowered.nodes()) {
    std::ranges::copy_if(node->outputs(), std::inserter(pairs, pairs.end()), retype_as_pairs);
  }
  // All other ops that are left with complex operands only carry them.
  for (ir::Node* node : ir::live_nodes(lowered)) {
    for (const ir::Region& region : node->regions) complex_to_pairs(*region.graph);
    if (pairs.empty() || node->inputs().empty()) continue;
    const CursorScope beside(*node);
    const Tensor x = node->input(0);
    const auto replace = [&](Tensor replacement) {
      if (pairs.contains(node->output())) pairs.insert(replacement);
      ir::replace_uses(node->output(), replacement);
    };
    const size_t last = node->inputs().size() - 1;
    const bool is_given_shape = (node->is(list_get_op) && last == 2) || (node->is(list_stack_op) && last == 1);
    if (node->is(complex_op)) {
      replace(stack({x, node->input(1)}, -1));
    } else if (node->is(real_op) || node->is(imag_op)) {
      replace(take(x, node->is(imag_op) ? 1 : 0, -1));
    } else if (node->is(shape_of_op) && pairs.contains(x)) {
      replace(dims_between(x, 0, x.rank() - 1));
    } else if (node->is(list_new_op) && pairs.contains(node->output())) {
      replace(list_new(x, node->output().dtype(), node->output()->type().shape));
    } else if (is_given_shape && pairs.contains(x)) {
      node->set_input(last, to_vector(graph_of(x), {node->input(last), 2}));
    }
  }
}

void retype_leaves_as_pairs(ir::Graph& graph) {
  for (const ir::Node* node : graph.nodes()) {
    if (node->role != ir::Role::computed) retype_as_pairs(node->output());
  }
}

}  // namespace regraft
