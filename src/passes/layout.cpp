#include "passes/layout.h"

#include <algorithm>

#include "ir/order.h"
#include "ops/all.h"
#include "ops/cases.h"
#include "passes/patterns.h"

namespace regraft {
namespace {

using namespace ops;

/// From one order of axes to another, with no parts.
Tensor reorder(Tensor physical, const Layout& from, const Layout& to) {
  Axes order;
  for (const int64_t axis : to.order) order.push_back(from.position_of(axis));
  return from.order == to.order ? physical : transpose(physical, order);
}

/// Gives the parts an axis of their own, at the end.
Tensor unfold_parts(Tensor physical, const Layout& layout) {
  Shape shape = physical->type().static_shape();
  shape.back() /= layout.parts;
  shape.push_back(layout.parts);
  return reshape(physical, shape);
}

Tensor join_parts(Tensor physical, const Layout& from) {
  const int64_t position = from.position_of(from.split_axis);
  Shape shape = physical->type().static_shape();
  shape[position] *= from.parts;
  shape.back() /= from.parts;
  return reshape(moveaxis(unfold_parts(physical, from), -1, position), shape);
}

/// `last` is the size of the last axis in the result of an elementwise op. An operand that is broadcast along only one
/// of the two things in the last physical axis is repeated there.
Tensor cut_parts(Tensor ordered, const Layout& to, int64_t last) {
  const int64_t position = to.position_of(to.split_axis);
  Shape shape = ordered->type().static_shape();
  if (shape[position] == 1 && shape.back() == 1) return ordered;
  const int64_t parts = shape[position] == 1 ? 1 : to.parts;
  shape[position] /= parts;
  Shape split = shape;
  split.insert(split.begin() + position, parts);
  Shape unfolded = shape;
  unfolded.back() = last;
  unfolded.push_back(to.parts);
  shape.back() = last * to.parts;
  return reshape(broadcast_to(moveaxis(reshape(ordered, split), position, -1), unfolded), shape);
}

Tensor convert(Tensor physical, const Layout& from, const Layout& to, const Type& result) {
  const int64_t last = to.parts > 1 ? result.dim(to.order.back()).size() : 0;
  if (from == to && (to.parts == 1 || physical->type().dim(-1) == last * to.parts)) return physical;
  physical = reorder(from.parts > 1 ? join_parts(physical, from) : physical, from, to);
  return to.parts > 1 ? cut_parts(physical, to, last) : physical;
}

Tensors all_in_layout(const ir::Node& node, const Layouts& layouts, const Layout& layout) {
  Tensors physical;
  for (const Tensor input : node.inputs()) physical.push_back(layouts.in_layout(input, layout, node.output()));
  return physical;
}

void through_transpose(const ir::Node& node, Layouts& layouts) {
  const Layout before = layouts.layout_of(node.input(0));
  const Axes new_axis = inverse_permutation(node.params.as<OnAxes>().axes);
  Layout after{{}, before.parts, before.parts > 1 ? new_axis[before.split_axis] : 0};
  for (const int64_t axis : before.order) after.order.push_back(new_axis[axis]);
  layouts.place(node.output(), layouts.in_layout(node.input(0), before), after);
}

/// Follows an operand that is as large as the result, since converting the smaller ones costs little.
void through_elementwise(const ir::Node& node, Layouts& layouts) {
  for (const Tensor input : node.inputs()) {
    if (input->type().dims() != node.output()->type().dims()) continue;
    const Layout layout = layouts.layout_of(input);
    if (layout.is_plain() || (layout.parts > 1 && !all_static(node.inputs()))) continue;
    return layouts.place(node.output(), emit(*node.def, all_in_layout(node, layouts, layout), node.params), layout);
  }
}

void through_reduction(const ir::Node& node, Layouts& layouts) {
  const Layout before = layouts.layout_of(node.input(0));
  const Reduce& reduce = node.params.as<Reduce>();
  const auto is_reduced = [&](int64_t axis) { return std::ranges::binary_search(reduce.axes, axis); };
  if (before.is_plain() || (before.parts > 1 && (!is_reduced(before.split_axis) || is_reduced(before.order.back()))))
    return;
  const auto renumbered = [&](int64_t axis) {
    return reduce.keep ? axis : axis - (std::ranges::lower_bound(reduce.axes, axis) - reduce.axes.begin());
  };

  Axes axes;
  Layout after;
  for (const int64_t axis : before.order) {
    if (is_reduced(axis)) axes.push_back(before.position_of(axis));
    if (!is_reduced(axis) || reduce.keep) after.order.push_back(renumbered(axis));
  }
  Tensor physical = emit(*node.def, {layouts.in_layout(node.input(0), before)}, Reduce{axes, reduce.keep});
  if (before.parts > 1) physical = emit(*node.def, {unfold_parts(physical, before)}, Reduce{{physical.rank()}, false});
  layouts.place(node.output(), physical, after);
}

void through_concatenation(const ir::Node& node, Layouts& layouts) {
  const Layout layout = layouts.layout_of(node.input(0));
  if (layout.is_plain() || layout.parts > 1) return;
  const OnAxis axis{static_cast<int>(layout.position_of(node.params.as<OnAxis>().axis))};
  layouts.place(node.output(), emit(concatenate_op, all_in_layout(node, layouts, layout), axis), layout);
}

/// For a slice, or for adding to one. The latter follows its update, since its base is mostly zeros.
void through_slicing(const ir::Node& node, Layouts& layouts) {
  const Layout layout = layouts.layout_of(node.input(node.is(slice_op) ? 0 : 3));
  if (layout.is_plain() || layout.parts > 1) return;
  Slicing slicing = node.params.as<Slicing>();
  for (int64_t& axis : slicing.axes) axis = layout.position_of(axis);
  Tensors inputs{layouts.in_layout(node.input(0), layout), node.input(1), node.input(2)};
  if (node.is(slice_add_op)) inputs.push_back(layouts.in_layout(node.input(3), layout));
  layouts.place(node.output(), emit(*node.def, inputs, slicing), layout);
}

void through_padding(const ir::Node& node, Layouts& layouts) {
  const Layout layout = layouts.layout_of(node.input(0));
  if (layout.is_plain() || layout.parts > 1) return;
  const auto reordered = [&](int input) { return take(node.input(input), Array(layout.order)); };
  const Tensor physical = layouts.in_layout(node.input(0), layout);
  layouts.place(node.output(), emit(pad_op, {physical, reordered(1), reordered(2), node.input(3)}), layout);
}

void pass_through(const ir::Node& node, Layouts& layouts) {
  if (node.is(transpose_op)) return through_transpose(node, layouts);
  if (node.def->kind == OpKind::elementwise) return through_elementwise(node, layouts);
  if (node.is(concatenate_op)) return through_concatenation(node, layouts);
  if (node.is(slice_op) || node.is(slice_add_op)) return through_slicing(node, layouts);
  if (node.is(pad_op)) return through_padding(node, layouts);
  if (node.is(sum_op) || node.is(max_op) || node.is(min_op) || node.is(mean_op))
    return through_reduction(node, layouts);
  if (is_static_pooling(node) && layouts.layout_of(node.input(0)) == Layout::channels_last(node.input(0).rank()))
    pool_with_channels_last(node, layouts);
}

}  // namespace

Layout Layout::plain(int rank) { return {axis_range(0, rank)}; }

Layout Layout::channels_last(int rank) {
  Layout layout = plain(rank);
  std::rotate(layout.order.begin() + 1, layout.order.begin() + 2, layout.order.end());
  return layout;
}

int64_t Layout::position_of(int64_t axis) const { return std::ranges::find(order, axis) - order.begin(); }

Shape Layout::physical_shape(const Shape& logical) const {
  Shape shape;
  for (const int64_t axis : order) shape.push_back(axis == split_axis ? logical[axis] / parts : logical[axis]);
  if (parts > 1) shape.back() *= parts;
  return shape;
}

Layouts::Placement Layouts::placement_of(Tensor logical) const {
  const auto found = placements_.find(logical);
  return found != placements_.end() ? found->second : Placement{logical, Layout::plain(logical.rank())};
}

Layout Layouts::layout_of(Tensor logical) const { return placement_of(logical).layout; }

Tensor Layouts::in_layout(Tensor logical, const Layout& layout, Tensor broadcast_like) const {
  const auto rank = std::ssize(layout.order);
  if (logical.rank() == 0) return logical;
  const Placement placement =
      placement_of(logical.rank() < rank ? expand_dims(logical, axis_range(0, rank - logical.rank())) : logical);
  return convert(placement.physical, placement.layout, layout, (broadcast_like ? broadcast_like : logical)->type());
}

void Layouts::place(Tensor logical, Tensor physical, const Layout& layout) {
  if (layout.is_plain()) return ir::replace_uses(logical, physical);
  if (physical->label.empty() && !logical->label.empty()) {
    physical->label = logical->label + "/axes_";
    for (const int64_t axis : layout.order) physical->label += std::to_string(axis);
  }
  placements_[logical] = {physical, layout};
}

bool is_static_pooling(const ir::Node& node) {
  return (node.is(max_pool_op) || node.is(max_pool_grad_op) || node.is(avg_pool_op) || node.is(avg_pool_grad_op)) &&
         all_static(node.inputs()) && all_static(node.outputs());
}

// The channels are pooled as one more spatial axis, with a window of 1.
void pool_with_channels_last(const ir::Node& node, Layouts& layouts) {
  const Layout layout = Layout::channels_last(node.input(0).rank());
  Pooling how = node.params.as<Pooling>();
  for (Shape* sizes : {&how.kernel, &how.window.strides, &how.window.dilations}) sizes->push_back(1);
  for (Shape* sizes : {&how.window.before, &how.window.after}) sizes->push_back(0);
  Tensors inputs;
  for (const Tensor input : node.inputs()) {
    if (node.def->shape_operands.contains(inputs.size())) {
      Shape shape = layout.physical_shape(node.output()->type().static_shape());
      shape.insert(shape.begin() + 1, 1);
      inputs.push_back(to_vector(graph_of(input), shape));
    } else {
      inputs.push_back(expand_dims(layouts.in_layout(input, layout), {1}));
    }
  }
  layouts.place(node.output(), squeeze(emit(*node.def, inputs, how), {1}), layout);
}

void assign_layouts(ir::Graph& graph, const LayoutRule& target) {
  Layouts layouts;
  const ir::Nodes nodes = ir::live_nodes(graph);
  for (const ir::Node* node : nodes) {
    for (const ir::Region& region : node->regions) assign_layouts(*region.graph, target);
    const CursorScope beside(*node);
    if (has_ranks(*node) && !target(*node, layouts)) pass_through(*node, layouts);
  }
  // Only now is it known which values are still read in the plain layout. Most are not.
  for (auto next = nodes.rbegin(); next != nodes.rend(); ++next) {
    ir::Node& node = **next;
    if (node.def->kind == OpKind::structural || node.output_count() != 1) continue;
    if (const Tensor logical = node.output(); !logical->users().empty() && logical.has_rank()) {
      if (layouts.layout_of(logical).is_plain()) continue;
      const CursorScope beside(node);
      ir::replace_uses(logical, layouts.in_layout(logical, Layout::plain(logical.rank())));
    }
    if (node.output()->users().empty() && node.control_users().empty()) graph.remove(node);
  }
}

}  // namespace regraft
