#include "passes/layout_movement.h"

#include <algorithm>

#include "nn/resize.h"
#include "ops/all.h"

namespace regraft {
namespace {

using namespace ops;

/// One node, whose operand `lead` has a layout that is not plain.
class LayoutPropagation {
 public:
  LayoutPropagation(const ir::Node& node, Layouts& layouts, size_t lead)
      : node_(node), layouts_(layouts), layout_(layouts.layout_of(node.input(lead))), inputs_(node.inputs()) {
    convert(lead);
  }

  bool run() {
    if (node_.def->kind == OpKind::elementwise) return elementwise();
    if (node_.is(broadcast_to_op) || node_.is(sum_to_op)) return keeps_rank() && to_shape();
    if (node_.is(take_op)) return keeps_rank() && place(on_axis());
    if (node_.is(softmax_op) || node_.is(log_softmax_op))
      return !is_last(node_.params.as<OnAxis>().axis) && place(on_axis());
    if (node_.is(standardize_op)) return standardizing();
    if (node_.is(resize_op)) return resizing();
    if (node_.is(squeeze_op)) return squeezing();
    if (node_.is(expand_dims_op)) return expanding();
    return false;
  }

 private:
  void convert(size_t input) { inputs_[input] = layouts_.in_layout(node_.input(input), layout_); }
  bool keeps_rank() const { return node_.output().rank() == std::ssize(layout_.order); }
  /// Runtimes are quickest along the last axis, so an op that works there stays there.
  bool is_last(int64_t axis) const { return axis == std::ssize(layout_.order) - 1; }

  Axes physical(Axes axes) const {
    for (int64_t& axis : axes) axis = inverse_permutation(layout_.order)[axis];
    return axes;
  }
  OnAxis on_axis() const { return {static_cast<int>(physical({node_.params.as<OnAxis>().axis})[0])}; }

  bool place(Params params) const {
    layouts_.place(node_.output(), emit(*node_.def, inputs_, std::move(params)), layout_);
    return true;
  }

  bool elementwise() {
    for (size_t i = 0; i < inputs_.size(); ++i) convert(i);
    return place(node_.params);
  }

  bool to_shape() {
    inputs_[1] = take(inputs_[1], Array(layout_.order));
    return place(node_.params);
  }

  bool standardizing() const {
    const auto& [axes, epsilon] = node_.params.as<Standardize>();
    if (axes.empty() || axes == axis_range(axes[0], std::ssize(layout_.order))) return false;
    return place(Standardize{normalize_axes(physical(axes), node_.output().rank()), epsilon});
  }

  bool resizing() const {
    Resize how = node_.params.as<Resize>();
    how.axes = physical(how.axes);
    return place(how);
  }

  bool squeezing() {
    const Axes& removed = node_.params.as<OnAxes>().axes;
    const OnAxes params{normalize_axes(physical(removed), inputs_[0].rank())};
    std::erase_if(layout_.order, [&](int64_t axis) { return std::ranges::binary_search(removed, axis); });
    for (int64_t& axis : layout_.order) axis -= std::ranges::lower_bound(removed, axis) - removed.begin();
    return place(params);
  }

  /// A new axis goes just before the one that follows it logically, as a spatial axis does, or else last.
  bool expanding() {
    const Axes& added = node_.params.as<OnAxes>().axes;
    Axes& order = layout_.order;
    for (const int64_t axis : added) {
      for (int64_t& other : order) other += other >= axis ? 1 : 0;
      order.insert(std::ranges::find(order, axis + 1), axis);
    }
    return place(OnAxes{normalize_axes(physical(added), node_.output().rank())});
  }

  const ir::Node& node_;
  Layouts& layouts_;
  Layout layout_;
  Tensors inputs_;
};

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
  return lead && LayoutPropagation(node, layouts, *lead).run();
}

}  // namespace regraft
