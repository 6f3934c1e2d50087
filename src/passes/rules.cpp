// The algebraic rules. None changes a result, but for the sign of a zero and the rounding of a small power.
#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "ops/all.h"
#include "ops/cases.h"
#include "ops/chain_rule.h"
#include "passes/patterns.h"
#include "passes/simplify.h"

namespace regraft {
namespace {

using namespace ops;

Tensor reshape_like(Tensor x, Tensor like) { return reshape(x, like->type().static_shape()); }

/// For an op that does nothing if it keeps the shape, such as a broadcast.
Tensor drop_if_same_shape(const ir::Node& node) {
  return same_shape(node.input(0), node.output()) ? node.input(0) : Tensor();
}

Tensor drop_same_dtype_cast(const ir::Node& node) {
  return node.input(0).dtype() == node.output().dtype() ? node.input(0) : Tensor();
}

/// A chain of views with a static result is one reshape, or none.
Tensor merge_views(const ir::Node& node) {
  if (node.def->kind != OpKind::view) return {};
  Tensor source = node.input(0);
  if (!source->type().is_static() || !node.output()->type().is_static()) return {};
  if (const ir::Node* inner = source->produced_by(reshape_op); inner && inner->input(0)->type().is_static())
    source = inner->input(0);
  if (same_shape(source, node.output())) return source;
  const bool is_canonical = node.is(reshape_op) && source == node.input(0) && node.input(1)->known();
  return is_canonical ? Tensor() : reshape_like(source, node.output());
}

/// With symbolic sizes, two views are only known to cancel where the second gives the shape that the first took.
Tensor cancel_views(const ir::Node& node) {
  if (node.def->kind != OpKind::view || node.input(0)->producer().def->kind != OpKind::view) return {};
  const Tensor source = node.input(0)->producer().input(0);
  return same_shape(source, node.output()) ? source : Tensor();
}

Tensor merge_transposes(const ir::Node& node) {
  const Axes& order = node.params.as<OnAxes>().axes;
  const Tensor x = node.input(0);
  if (std::ranges::is_sorted(order)) return x;
  if (const ir::Node* inner = x->produced_by(transpose_op)) {
    Axes merged;
    for (const int64_t axis : order) merged.push_back(inner->params.as<OnAxes>().axes[axis]);
    return transpose(inner->input(0), merged);
  }
  // Moving axes of size 1 moves no element.
  Axes long_axes = order;
  std::erase_if(long_axes, [&](int64_t axis) { return x->type().dim(axis) == 1; });
  return x->type().is_static() && std::ranges::is_sorted(long_axes) ? reshape_like(x, node.output()) : Tensor();
}

/// Once sizes are known, undoing a broadcast is a plain sum.
Tensor resolve_sum_to(const ir::Node& node) {
  const Type& from = node.input(0)->type();
  const Type& to = node.output()->type();
  if (!from.is_static() || !to.is_static()) return {};
  Axes axes;
  for (int axis = 0; axis < from.rank(); ++axis) {
    const int from_end = axis - from.rank();
    if (from_end < -to.rank() || to.dim(from_end) != from.dim(axis)) axes.push_back(axis);
  }
  return reshape_like(emit(sum_op, {node.input(0)}, Reduce{axes, true}), node.output());
}

Tensor drop_trivial_sum(const ir::Node& node) {
  const Type& x = node.input(0)->type();
  const auto is_single = [&](int64_t axis) { return x.dim(axis) == 1; };
  if (!x.is_static() || !std::ranges::all_of(node.params.as<Reduce>().axes, is_single)) return {};
  return reshape_like(node.input(0), node.output());
}

bool is_elementwise_on_broadcast(const ir::Node& node) {
  return node.def->kind == OpKind::elementwise &&
         std::ranges::any_of(node.inputs(), [](Tensor input) { return input->produced_by(broadcast_to_op); });
}

/// An elementwise op broadcasts by itself, so an explicit broadcast moves past it, where it often vanishes.
Tensor sink_broadcasts(const ir::Node& node) {
  if (!is_elementwise_on_broadcast(node) || !node.output()->type().is_static() || !all_static(node.inputs())) return {};
  Tensors inputs = node.inputs();
  for (Tensor& input : inputs) {
    const ir::Node* broadcast = input->produced_by(broadcast_to_op);
    if (broadcast && broadcast->input(0)->type().is_static()) input = broadcast->input(0);
  }
  if (inputs == node.inputs()) return {};
  return broadcast_to(emit(*node.def, inputs, node.params), node.output()->type().static_shape());
}

/// With symbolic sizes, a broadcast is only known to be needless where another operand has the result's shape.
Tensor drop_needless_broadcasts(const ir::Node& node) {
  if (!is_elementwise_on_broadcast(node)) return {};
  const auto is_whole = [&](Tensor x) {
    return !x->produced_by(broadcast_to_op) && x.shape() == node.output().shape();
  };
  if (std::ranges::none_of(node.inputs(), is_whole)) return {};
  Tensors inputs = node.inputs();
  for (Tensor& input : inputs) {
    if (const ir::Node* broadcast = input->produced_by(broadcast_to_op)) input = broadcast->input(0);
  }
  return inputs == node.inputs() ? Tensor() : emit(*node.def, inputs, node.params);
}

/// `x op identity` is x, and with `Commutes` so is `identity op x`.
template <int Identity, bool Commutes>
Tensor drop_identity_operand(const ir::Node& node) {
  for (int side = Commutes ? 0 : 1; side < 2; ++side) {
    const Tensor other = node.input(1 - side);
    if (filling_of(node.input(side)) == Identity && same_shape(other, node.output())) return other;
  }
  return {};
}

/// What is left is a broadcast, which mostly vanishes in its turn.
Tensor drop_true_operand(const ir::Node& node) {
  for (int side = 0; side < 2 && node.output().dtype() == DType::boolean; ++side) {
    const Tensor mask = node.input(side);
    if (filling_of(mask) == 1 && same_shape(mask, node.output()))
      return broadcast_to(node.input(1 - side), shape_of(mask));
  }
  return {};
}

/// Whether every element is certain to be finite and not zero.
bool is_regular(Tensor x) {
  const auto test = [](double value) { return std::isnormal(value); };
  if (const std::optional<double> filling = filling_of(x)) return test(*filling);
  return x->known() && std::ranges::all_of(x->known().to_doubles(), test);
}

/// Beside a finite operand that is not zero, a zero needs no guard against an infinite slope.
template <auto Plain>
Tensor drop_zero_guard(const ir::Node& node) {
  return std::ranges::any_of(node.inputs(), is_regular) ? Plain(node.input(0), node.input(1)) : Tensor();
}

Tensor reduce_power_strength(const ir::Node& node) {
  const Tensor x = node.input(0);
  const std::optional<double> exponent = number_in(node.input(1));
  if (!is_float(x.dtype()) || !same_shape(x, node.output())) return {};
  if (exponent == 2) return x * x;
  if (exponent == 3) return x * x * x;
  if (exponent == 4) return square(x * x);
  if (exponent == -1) return 1 / x;
  return {};
}

bool swaps_last_axes(const ir::Node& transposition) {
  Axes order = transposition.params.as<OnAxes>().axes;
  if (order.size() < 2) return false;
  std::swap(order.end()[-1], order.end()[-2]);
  return std::ranges::is_sorted(order);
}

Tensor fold_transposes(const ir::Node& node) {
  Matmul how = node.params.as<Matmul>();
  const auto absorb = [](Tensor operand, bool& transposed) {
    const ir::Node* producer = operand->produced_by(transpose_op);
    if (!producer || !swaps_last_axes(*producer)) return operand;
    transposed = !transposed;
    return producer->input(0);
  };
  const Tensor a = absorb(node.input(0), how.transpose_a);
  const Tensor b = absorb(node.input(1), how.transpose_b);
  return how == node.params.as<Matmul>() ? Tensor() : matrix_product(a, b, how);
}

/// The transpose of a b is b^T a^T, as in the gradient of a weight that is stored transposed.
Tensor transpose_inside_matmul(const ir::Node& node) {
  const ir::Node* matmul = node.input(0)->produced_by(matmul_op);
  if (!matmul || matmul->output()->users().size() > 1 || !swaps_last_axes(node)) return {};
  const auto [transpose_a, transpose_b] = matmul->params.as<Matmul>();
  return matrix_product(matmul->input(1), matmul->input(0), {!transpose_b, !transpose_a});
}

Tensor drop_whole_slice(const ir::Node& node) {
  const bool forwards = std::ranges::all_of(node.params.as<Slicing>().steps, [](int64_t step) { return step > 0; });
  return forwards ? drop_if_same_shape(node) : Tensor();
}

/// Parts that are added to zeros and fill them exactly, as in the gradient of a split, are concatenated.
Tensor join_added_slices(const ir::Node& node) {
  const Slicing& slicing = node.params.as<Slicing>();
  if (slicing.steps != Shape{1} || !node.output()->type().is_static()) return {};
  const int64_t axis = slicing.axes[0];
  const int64_t size = node.output()->type().dim(axis).size();
  constexpr size_t kMostParts = 16;
  std::multimap<int64_t, Tensor> parts;
  Tensor base = node.output();
  for (const ir::Node* link = &node; link; base = link->input(0), link = base->produced_by(slice_add_op)) {
    const bool is_fixed = link->input(1)->known() && link->input(3)->type().is_static() && link->params == node.params;
    if (!is_fixed || parts.size() == kMostParts || (link != &node && link->output()->users().size() > 1)) return {};
    parts.emplace(resolve_slice(size, link->input(1)->known().to_integers()[0], kPastEnd, 1).start.size(),
                  link->input(3));
  }
  if (filling_of(base) != 0) return {};
  std::vector<Operand> ordered;
  int64_t filled = 0;
  for (const auto& [start, part] : parts) {
    if (start != std::exchange(filled, filled + part->type().dim(axis).size())) return {};
    ordered.emplace_back(part);
  }
  return filled == size ? concatenate(ordered, axis) : Tensor();
}

/// As in the gradient of a flip.
Tensor reverse_instead_of_adding(const ir::Node& node) {
  const auto& [axes, steps] = node.params.as<Slicing>();
  if (steps != Shape(steps.size(), -1) || filling_of(node.input(0)) != 0 || !node.output()->type().is_static())
    return {};
  return same_shape(node.input(3), node.output()) ? flip(node.input(3), axes) : Tensor();
}

/// PyTorch gathers and scatters whole rows, as over a graph's edges, by repeating a vector of indices along them.
Tensor index_whole_rows(const ir::Node& node) {
  const bool reads = node.is(take_along_axis_op);
  const int axis = reads ? node.params.as<OnAxis>().axis : node.params.as<Put>().axis;
  const ir::Node* broadcast = node.input(1)->produced_by(broadcast_to_op);
  if (!broadcast || !all_static(node.inputs()) || !broadcast->input(0)->type().is_static()) return {};
  Dims rows = node.input(0)->type().dims();
  rows[axis] = node.input(1)->type().dim(axis);
  const Tensor indices = parameter_along(broadcast->input(0), node.input(1), {axis});
  if (!indices || rows != node.input(1)->type().dims()) return {};
  return reads ? take(node.input(0), indices, axis)
               : put(node.input(0), indices, node.input(2), axis, node.params.as<Put>().combine);
}

Tensor drop_empty_padding(const ir::Node& node) {
  const auto is_zero = [](Tensor sizes) {
    return sizes->known() && sizes->known().to_integers() == Shape(sizes->known().size());
  };
  return is_zero(node.input(1)) && is_zero(node.input(2)) ? node.input(0) : Tensor();
}

Tensor drop_lone_concatenation(const ir::Node& node) { return node.inputs().size() == 1 ? node.input(0) : Tensor(); }

/// Reading a shape from further upstream spares computing, keeping or taping a value for its shape alone.
Tensor read_shape_upstream(const ir::Node& node) {
  Tensor source = node.input(0);
  const auto has_same_shape = [&](Tensor other) { return !other->type().is_list() && same_shape(other, source); };
  // The limit keeps a long chain with a reader at every link from taking quadratic time.
  for (int steps = 0; steps < 64 && source->producer().def->kind != OpKind::structural; ++steps) {
    const ir::Node& producer = source->producer();
    if (producer.is(broadcast_to_op) || producer.is(sum_to_op)) return producer.input(1);
    if (producer.is(conv_input_grad_op)) return producer.input(2);
    if (producer.is(transpose_op)) return dims_of(producer.input(0), producer.params.as<OnAxes>().axes);
    const auto upstream = std::ranges::find_if(producer.inputs(), has_same_shape);
    if (upstream == producer.inputs().end()) break;
    source = *upstream;
  }
  return source == node.input(0) ? Tensor() : shape_of(source);
}

Tensor read_length_upstream(const ir::Node& node) {
  const ir::Node& producer = node.input(0)->producer();
  if (producer.is(list_new_op)) return producer.input(0);
  return producer.is(list_set_op) || producer.is(list_splice_op) ? list_size(producer.input(0)) : Tensor();
}

Tensor cancel_unstacking(const ir::Node& node) {
  const ir::Node* unstacking = node.input(0)->produced_by(list_unstack_op);
  return unstacking ? unstacking->input(0) : Tensor();
}

/// As when a TensorArray is filled from a tensor.
Tensor drop_overwritten_list(const ir::Node& node) {
  const Tensor source = node.input(2);
  const std::optional<Dims> count = node.input(4)->facts().symbolic_elements();
  if (!count || number_in(node.input(1)) != 0 || number_in(node.input(3)) != 0 ||
      node.params.as<ListWrite>().accumulate)
    return {};
  return node.input(0)->type().length == count->front() && source->type().length == count->front() ? source : Tensor();
}

/// Whether an index is one that an axis of size 1 has.
bool is_only_index(Tensor index) {
  const double number = index.rank() == 0 ? number_in(index).value_or(1) : 1;
  return number == 0 || number == -1;
}

/// Whether a `take` or a `put` covers its axis, as for the one direction of an ONNX LSTM.
bool picks_all(const ir::Node& node, int axis) {
  return all_static(node.inputs()) && node.input(0)->type().dim(axis) == 1 && is_only_index(node.input(1));
}

Tensor take_by_reshaping(const ir::Node& node) {
  return picks_all(node, node.params.as<OnAxis>().axis) ? reshape_like(node.input(0), node.output()) : Tensor();
}

Tensor put_by_reshaping(const ir::Node& node) {
  const auto [axis, combine] = node.params.as<Put>();
  const bool fills = combine == Combine::add && filling_of(node.input(0)) == 0 && picks_all(node, axis);
  return fills ? reshape_like(node.input(2), node.output()) : Tensor();
}

/// The one element along an axis that was just added.
Tensor cancel_expansion(const ir::Node& node) {
  const ir::Node* expansion = node.input(0)->produced_by(expand_dims_op);
  if (!expansion || !is_only_index(node.input(1))) return {};
  return expansion->params.as<OnAxes>().axes == Axes{node.params.as<OnAxis>().axis} ? expansion->input(0) : Tensor();
}

struct Rule {
  /// Null for every op.
  const OpDef* op;
  /// A replacement of the same type, or null.
  Tensor (*apply)(const ir::Node&);
};

constexpr Rule kRules[] = {
    {nullptr, merge_views},
    {nullptr, cancel_views},
    {nullptr, sink_broadcasts},
    {nullptr, drop_needless_broadcasts},
    {&cast_op, drop_same_dtype_cast},
    {&complex_op, cancel_complex},
    {&real_op, cancel_complex},
    {&imag_op, cancel_complex},
    {&transpose_op, merge_transposes},
    {&transpose_op, transpose_inside_matmul},
    {&reshape_op, drop_if_same_shape},
    {&broadcast_to_op, drop_if_same_shape},
    {&sum_to_op, drop_if_same_shape},
    {&sum_to_op, resolve_sum_to},
    {&sum_op, drop_trivial_sum},
    {&add_op, drop_identity_operand<0, true>},
    {&subtract_op, drop_identity_operand<0, false>},
    {&multiply_op, drop_identity_operand<1, true>},
    {&divide_op, drop_identity_operand<1, false>},
    {&and_op, drop_true_operand},
    {&scale_gradient_op, drop_zero_guard<multiply>},
    {&divide_gradient_op, drop_zero_guard<divide>},
    {&strong_multiply_op, drop_zero_guard<multiply>},
    {&power_op, drop_identity_operand<1, false>},
    {&power_op, reduce_power_strength},
    {&matmul_op, fold_transposes},
    {&slice_op, drop_whole_slice},
    {&slice_add_op, join_added_slices},
    {&slice_add_op, reverse_instead_of_adding},
    {&take_op, cancel_expansion},
    {&take_op, take_by_reshaping},
    {&put_op, put_by_reshaping},
    {&take_along_axis_op, index_whole_rows},
    {&put_along_axis_op, index_whole_rows},
    {&pad_op, drop_empty_padding},
    {&concatenate_op, drop_lone_concatenation},
    {&shape_of_op, read_shape_upstream},
    {&list_splice_op, drop_overwritten_list},
    {&list_stack_op, cancel_unstacking},
    {&list_size_op, read_length_upstream},
};

}  // namespace

Tensor apply_algebraic_rules(const ir::Node& node) {
  if (!has_ranks(node)) return node.is(cast_op) ? drop_same_dtype_cast(node) : Tensor();
  for (const Rule& rule : kRules) {
    if (rule.op && rule.op != node.def) continue;
    if (const Tensor replacement = rule.apply(node)) return replacement;
  }
  return {};
}

}  // namespace regraft
