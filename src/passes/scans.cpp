#include "passes/scans.h"

#include <algorithm>
#include <functional>

#include "ops/all.h"
#include "passes/patterns.h"

namespace regraft {
namespace {

using namespace ops;

Tensor skip_index_casts(Tensor x) {
  const auto is_index = [](Tensor y) { return y.dtype() == DType::int32 || y.dtype() == DType::int64; };
  while (x->produced_by(cast_op) && is_index(x) && is_index(x->producer().input(0))) x = x->producer().input(0);
  return x;
}

/// The `x` of `x + 1`, or null.
Tensor incremented_in(Tensor sum) {
  const ir::Node* node = skip_index_casts(sum)->produced_by(add_op);
  return node && number_in(node->input(1)) == 1 ? skip_index_casts(node->input(0)) : Tensor();
}

/// Unknown unless `x` is a scalar whose value follows from sizes.
Dim size_in(Tensor x) {
  const std::optional<Dims> elements = x.rank() == 0 ? x->facts().symbolic_elements() : std::nullopt;
  return elements ? elements->front() : Dim::unknown();
}

/// Adds the operands of a tree of one op.
void add_leaves(Tensor x, const OpDef& op, Tensors& leaves, int depth = 4) {
  if (depth == 0 || !x->produced_by(op)) return leaves.push_back(x);
  for (const Tensor input : x->producer().inputs()) add_leaves(input, op, leaves, depth - 1);
}

/// The limits that a condition holds counters under, unless it tests anything else. `limit` gives that of one test.
std::optional<Tensors> limits_in(Tensor condition, const std::function<Tensor(Tensor, Tensor)>& limit) {
  Tensors tests;
  add_leaves(condition, and_op, tests);
  Tensors limits;
  for (const Tensor test : tests) {
    if (number_in(test) == 1) continue;
    const ir::Node* less = test->produced_by(less_op);
    const Tensor found = less ? limit(less->input(0), less->input(1)) : Tensor();
    if (!found) return std::nullopt;
    add_leaves(found, minimum_op, limits);
  }
  return limits;
}

}  // namespace

std::optional<Scan> Scan::of(const ir::Node& loop) {
  if (!loop.is(while_op) || !loop.control_users().empty() || !loop.region().exit().control_inputs().empty()) return {};
  Scan scan(loop);
  const auto firsts =
      limits_in(loop.input(0), [](Tensor zero, Tensor limit) { return number_in(zero) == 0 ? limit : Tensor(); });
  const auto limits = limits_in(scan.next(0), [&](Tensor count, Tensor limit) {
    return incremented_in(count) && scan.is_time(incremented_in(count)) ? scan.invariant(limit) : Tensor();
  });
  if (!firsts || !limits || limits->empty()) return {};
  // The first iteration must be held to the same limits as the others.
  const auto is_among = [](const Tensors& others) {
    return [&](Tensor limit) { return number_in(limit) > 0 || std::ranges::count(others, limit) > 0; };
  };
  if (!std::ranges::all_of(*firsts, is_among(*limits)) || !std::ranges::all_of(*limits, is_among(*firsts))) return {};

  std::optional<Dim> length;
  Tensors at_least_once;
  for (const Tensor limit : *limits) {
    if (const Tensor least = limit->produced_by(maximum_op) && number_in(limit->producer().input(0)) == 1
                                 ? limit->producer().input(1)
                                 : Tensor()) {
      at_least_once.push_back(least);
    } else {
      length = length ? min(*length, size_in(limit)) : size_in(limit);
    }
  }
  std::erase_if(at_least_once, [&](Tensor limit) { return size_in(limit) == length; });
  if (!length || at_least_once.size() > 1) return {};
  scan.length_ = *length;
  if (!at_least_once.empty()) scan.early_end_ = at_least_once[0];
  return scan;
}

bool Scan::is_time(Tensor x) const {
  x = skip_index_casts(x);
  if (x->type().is_list() || x.rank() != 0 || (x.dtype() != DType::int32 && x.dtype() != DType::int64)) return false;
  for (size_t i = 1; i < end(); ++i) {
    if (x == current(i)) return number_in(initial(i)) == 0 && incremented_in(next(i)) == x;
  }
  return x == current(0);
}

Tensor Scan::invariant(Tensor x, int depth) const {
  if (const auto found = invariants_.find(x); found != invariants_.end()) return found->second;
  const Tensors& parameters = loop_->region().parameters();
  const auto captured = std::find(parameters.begin() + static_cast<int>(end()), parameters.end(), x);
  if (captured != parameters.end()) return loop_->input(captured - parameters.begin());
  if (x->known()) return invariants_[x] = constant(loop_->graph().root(), x->known());
  const ir::Node& node = x->producer();
  if (depth == 0 || node.def->kind == OpKind::structural || node.output_count() != 1) return {};
  Tensors inputs;
  for (const Tensor input : node.inputs()) {
    if (!inputs.emplace_back(invariant(input, depth - 1))) return invariants_[x] = Tensor();
  }
  return invariants_[x] = emit(*node.def, inputs, node.params);
}

Tensor Scan::sequence(Tensor x) const {
  // Views that cancel, as those of a tile by ones do.
  for (Tensor source = x; source->producer().def->kind == OpKind::view;) {
    source = source->producer().input(0);
    if (same_shape(source, x)) return sequence(source);
  }
  const ir::Node& node = x->producer();
  const bool takes_row = node.is(take_op) && node.params.as<OnAxis>().axis == 0;
  Tensor rows = (takes_row || node.is(list_get_op)) && is_time(node.input(1)) ? invariant(node.input(0)) : Tensor();
  if (rows && !takes_row) rows = rows->produced_by(list_unstack_op) ? rows->producer().input(0) : Tensor();
  return rows && rows->type().dim(0) == length_ ? rows : Tensor();
}

}  // namespace regraft
