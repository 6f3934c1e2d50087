#include "passes/layout_movement.h"

#include <algorithm>

#include "nn/resize.h"
#include "ops/all.h"

namespace regraft {
namespace {

using namespace ops;

/// The operand whose layout the result should follow.
std::optional<size_t> lead_of(const ir::Node& node, const Layouts& layouts) {
  const auto is_permuted = [&](size_t i) { return !layouts.layout_of(node.input(i)).is_plain(); };
  if (node.def->kind != OpKind::elementwise) return is_permuted(0) ? std::optional<size_t>(0) : std::nullopt;
  // Symbolic sizes may keep every operand from being known to be as large as the result.
  const auto ones = [](Tensor x) { return std::ranges::count(x->type().dims(), Dim(1)); };
  for (size_t i = 0; i < node.inputs().size(); ++i) {
    const Tensor x = node.input(i);
    if (x.rank() == node.output().rank() && ones(x) == ones(node.output()) && is_permuted(i)) return i;
  }
  return std::nullopt;
}

}  // namespace

bool through_movement(const ir::Node& node, Layouts& layouts) {
  if (node.def->kind == OpKind::structural || node.inputs().empty()) return false;
  const std::optional<size_t> lead = lead_of(node, layouts);
  if (!lead) return false;
  Layout layout = layouts.layout_of(node.input(*lead));
  Axes& order = layout.order;
  const int rank = node.output().rank();
  Tensors inputs = node.inputs();
  inputs[*lead] = layouts.in_layout(inputs[*lead], layout);
  const auto physical = [&](Axes axes) {
    for (int64_t& axis : axes) axis = inverse_permutation(order)[axis];
    return axes;
  };
  const auto place = [&](Params params) {
    layouts.place(node.output(), emit(*node.def, inputs, std::move(params)), layout);
    return true;
  };

  if (node.def->kind == OpKind::elementwise) {
    for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = layouts.in_layout(node.input(i), layout);
    return place(node.params);
  }
  if (node.is(squeeze_op)) {
    const Axes& removed = node.params.as<OnAxes>().axes;
    const OnAxes params{normalize_axes(physical(removed), inputs[0].rank())};
    std::erase_if(order, [&](int64_t axis) { return std::ranges::binary_search(removed, axis); });
    for (int64_t& axis : order) axis -= std::ranges::lower_bound(removed, axis) - removed.begin();
    return place(params);
  }
  if (node.is(expand_dims_op)) {
    // A new axis goes just before the one that follows it logically, as a spatial axis does, or else last.
    const Axes& added = node.params.as<OnAxes>().axes;
    for (const int64_t axis : added) {
      for (int64_t& other : order) other += other >= axis ? 1 : 0;
      order.insert(std::ranges::find(order, axis + 1), axis);
    }
    return place(OnAxes{normalize_axes(physical(added), rank)});
  }
  if (rank != std::ssize(order)) return false;
  if (node.is(broadcast_to_op) || node.is(sum_to_op)) {
    inputs[1] = take(inputs[1], Array(order));
    return place(node.params);
  }
  if (node.is(resize_op)) {
    Resize how = node.params.as<Resize>();
    how.axes = physical(how.axes);
    return place(how);
  }
  // Runtimes are quickest along the last axes, so a softmax or a norm that works there stays there.
  if (node.is(take_op) || node.is(softmax_op) || node.is(log_softmax_op)) {
    const int axis = node.params.as<OnAxis>().axis;
    return (node.is(take_op) || axis != rank - 1) && place(OnAxis{static_cast<int>(physical({axis})[0])});
  }
  if (!node.is(standardize_op)) return false;
  const auto& [axes, epsilon] = node.params.as<Standardize>();
  if (axes.empty() || axes == axis_range(axes[0], rank)) return false;
  return place(Standardize{normalize_axes(physical(axes), rank), epsilon});
}

}  // namespace regraft
