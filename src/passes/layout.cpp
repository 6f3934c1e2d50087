#include "passes/layout.h"

#include <algorithm>

#include "ir/order.h"
#include "ops/all.h"
#include "passes/patterns.h"

namespace regraft {
namespace {

using namespace ops;

int64_t position_of(const Layout& layout, int64_t axis) {
  return std::ranges::find(layout.order, axis) - layout.order.begin();
}

/// From one order of axes to another, with no blocks.
Tensor reorder(Tensor physical, const Layout& from, const Layout& to) {
  Axes order;
  for (const int64_t axis : to.order) order.push_back(position_of(from, axis));
  return from.order == to.order ? physical : transpose(physical, order);
}

Tensor join_blocks(Tensor physical, const Layout& from) {
  const int64_t position = position_of(from, from.blocked_axis);
  Shape shape = physical->type().static_shape();
  shape[position] *= shape.back();
  shape.pop_back();
  return reshape(moveaxis(physical, -1, position + 1), shape);
}

Tensor cut_blocks(Tensor physical, const Layout& to) {
  const int64_t position = position_of(to, to.blocked_axis);
  Shape shape = physical->type().static_shape();
  // An axis that is broadcast stays so in both parts.
  const int64_t block = shape[position] == 1 ? 1 : to.block;
  shape[position] /= block;
  shape.insert(shape.begin() + position + 1, block);
  return moveaxis(reshape(physical, shape), position + 1, -1);
}

Tensor convert(Tensor physical, const Layout& from, const Layout& to) {
  if (from == to) return physical;
  physical = reorder(from.block != 0 ? join_blocks(physical, from) : physical, from, to);
  return to.block != 0 ? cut_blocks(physical, to) : physical;
}

Tensors all_in_layout(const ir::Node& node, const Layouts& layouts, const Layout& layout) {
  Tensors physical;
  for (const Tensor input : node.inputs()) physical.push_back(layouts.in_layout(input, layout));
  return physical;
}

void through_transpose(const ir::Node& node, Layouts& layouts) {
  const Layout before = layouts.layout_of(node.input(0));
  const Axes new_axis = inverse_permutation(node.params.as<OnAxes>().axes);
  Layout after{{}, before.block != 0 ? new_axis[before.blocked_axis] : 0, before.block};
  for (const int64_t axis : before.order) after.order.push_back(new_axis[axis]);
  layouts.place(node.output(), layouts.in_layout(node.input(0), before), after);
}

/// Follows an operand that is as large as the result, since converting the smaller ones costs little.
void through_elementwise(const ir::Node& node, Layouts& layouts) {
  for (const Tensor input : node.inputs()) {
    if (input->type().dims() != node.output()->type().dims()) continue;
    const Layout layout = layouts.layout_of(input);
    if (layout.is_plain() || (layout.block != 0 && !all_static(node.inputs()))) continue;
    return layouts.place(node.output(), emit(*node.def, all_in_layout(node, layouts, layout), node.params), layout);
  }
}

void through_reduction(const ir::Node& node, Layouts& layouts) {
  const Layout before = layouts.layout_of(node.input(0));
  if (before.is_plain()) return;
  const Reduce& reduce = node.params.as<Reduce>();
  const auto is_reduced = [&](int64_t axis) { return std::ranges::binary_search(reduce.axes, axis); };
  const auto renumbered = [&](int64_t axis) {
    return reduce.keep ? axis : axis - (std::ranges::lower_bound(reduce.axes, axis) - reduce.axes.begin());
  };

  Axes axes;
  Layout after;
  for (const int64_t axis : before.order) {
    if (is_reduced(axis)) axes.push_back(position_of(before, axis));
    if (!is_reduced(axis) || reduce.keep) after.order.push_back(renumbered(axis));
  }
  const bool loses_blocks = before.block != 0 && is_reduced(before.blocked_axis);
  if (loses_blocks) axes.push_back(std::ssize(before.order));
  if (before.block != 0 && !loses_blocks) after = {after.order, renumbered(before.blocked_axis), before.block};
  Tensor physical = emit(*node.def, {layouts.in_layout(node.input(0), before)}, Reduce{axes, reduce.keep});
  if (loses_blocks && reduce.keep) physical = squeeze(physical, {-1});
  layouts.place(node.output(), physical, after);
}

void through_concatenation(const ir::Node& node, Layouts& layouts) {
  const Layout layout = layouts.layout_of(node.input(0));
  const auto has_whole_blocks = [&](Tensor part) {
    return part->type().is_static() && part->type().dim(layout.blocked_axis).size() % layout.block == 0;
  };
  if (layout.is_plain() || (layout.block != 0 && !std::ranges::all_of(node.inputs(), has_whole_blocks))) return;
  const OnAxis axis{static_cast<int>(position_of(layout, node.params.as<OnAxis>().axis))};
  layouts.place(node.output(), emit(concatenate_op, all_in_layout(node, layouts, layout), axis), layout);
}

/// For a slice, or for adding to one. The latter follows its update, since its base is mostly zeros.
void through_slicing(const ir::Node& node, Layouts& layouts) {
  const Layout layout = layouts.layout_of(node.input(node.is(slice_op) ? 0 : 3));
  if (layout.is_plain() || layout.block != 0) return;
  Slicing slicing = node.params.as<Slicing>();
  for (int64_t& axis : slicing.axes) axis = position_of(layout, axis);
  Tensors inputs{layouts.in_layout(node.input(0), layout), node.input(1), node.input(2)};
  if (node.is(slice_add_op)) inputs.push_back(layouts.in_layout(node.input(3), layout));
  layouts.place(node.output(), emit(*node.def, inputs, slicing), layout);
}

void through_padding(const ir::Node& node, Layouts& layouts) {
  const Layout layout = layouts.layout_of(node.input(0));
  if (layout.is_plain() || layout.block != 0) return;
  const auto reordered = [&](int input) { return take(node.input(input), Array(layout.order)); };
  const Tensor physical = layouts.in_layout(node.input(0), layout);
  layouts.place(node.output(), emit(pad_op, {physical, reordered(1), reordered(2), node.input(3)}), layout);
}

/// Channels that lie last are pooled as one more spatial axis, with a window of 1.
void through_pooling(const ir::Node& node, Layouts& layouts) {
  const Layout layout = layouts.layout_of(node.input(0));
  const int rank = node.input(0).rank();
  const bool is_last = layout == Layout::channels_last(rank);
  const bool is_blocked = layout.block != 0 && layout == Layout::channel_blocks(rank, layout.block);
  if ((!is_last && !is_blocked) || !all_static(node.inputs()) || !all_static(node.outputs())) return;

  Pooling how = node.params.as<Pooling>();
  for (Shape* sizes : {&how.kernel, &how.window.strides, &how.window.dilations}) sizes->push_back(1);
  for (Shape* sizes : {&how.window.before, &how.window.after}) sizes->push_back(0);
  Tensors inputs;
  for (const Tensor input : node.inputs()) {
    if (node.def->shape_operands.contains(inputs.size())) {
      Shape shape = layout.physical_shape(node.output()->type().static_shape());
      if (is_last) shape.insert(shape.begin() + 1, 1);
      inputs.push_back(to_vector(graph_of(input), shape));
    } else {
      const Tensor physical = layouts.in_layout(input, layout);
      inputs.push_back(is_last ? expand_dims(physical, {1}) : physical);
    }
  }
  const Tensor pooled = emit(*node.def, inputs, how);
  layouts.place(node.output(), is_last ? squeeze(pooled, {1}) : pooled, layout);
}

void pass_through(const ir::Node& node, Layouts& layouts) {
  if (node.is(transpose_op)) return through_transpose(node, layouts);
  if (node.def->kind == OpKind::elementwise) return through_elementwise(node, layouts);
  if (node.is(concatenate_op)) return through_concatenation(node, layouts);
  if (node.is(slice_op) || node.is(slice_add_op)) return through_slicing(node, layouts);
  if (node.is(pad_op)) return through_padding(node, layouts);
  if (node.is(sum_op) || node.is(max_op) || node.is(min_op) || node.is(mean_op))
    return through_reduction(node, layouts);
  if (node.is(max_pool_op) || node.is(max_pool_grad_op) || node.is(avg_pool_op) || node.is(avg_pool_grad_op)) {
    return through_pooling(node, layouts);
  }
}

}  // namespace

Layout Layout::plain(int rank) { return {axis_range(0, rank)}; }

Layout Layout::channels_last(int rank) {
  Layout layout = plain(rank);
  std::rotate(layout.order.begin() + 1, layout.order.begin() + 2, layout.order.end());
  return layout;
}

Layout Layout::channel_blocks(int rank, int64_t block) { return {axis_range(0, rank), 1, block}; }

Shape Layout::physical_shape(const Shape& logical) const {
  Shape shape;
  for (const int64_t axis : order)
    shape.push_back(block != 0 && axis == blocked_axis ? logical[axis] / block : logical[axis]);
  if (block != 0) shape.push_back(block);
  return shape;
}

Layouts::Placement Layouts::placement_of(Tensor logical) const {
  const auto found = placements_.find(logical);
  return found != placements_.end() ? found->second : Placement{logical, Layout::plain(logical.rank())};
}

Layout Layouts::layout_of(Tensor logical) const { return placement_of(logical).layout; }

Tensor Layouts::in_layout(Tensor logical, const Layout& layout) const {
  const auto rank = std::ssize(layout.order);
  if (logical.rank() == 0) return logical;
  const Placement placement =
      placement_of(logical.rank() < rank ? expand_dims(logical, axis_range(0, rank - logical.rank())) : logical);
  return convert(placement.physical, placement.layout, layout);
}

void Layouts::place(Tensor logical, Tensor physical, const Layout& layout) {
  const Tensor plain = convert(physical, layout, Layout::plain(logical.rank()));
  if (plain != physical && physical->label.empty() && !logical->label.empty()) {
    physical->label = logical->label + "/axes_";
    for (const int64_t axis : layout.order) physical->label += std::to_string(axis);
  }
  ir::replace_uses(logical, plain);
  if (!layout.is_plain()) placements_[plain] = {physical, layout};
}

void assign_layouts(ir::Graph& graph, const LayoutRule& target) {
  Layouts layouts;
  for (const ir::Node* node : ir::live_nodes(graph)) {
    for (const ir::Region& region : node->regions) assign_layouts(*region.graph, target);
    const CursorScope beside(*node);
    if (!target(*node, layouts)) pass_through(*node, layouts);
  }
}

}  // namespace regraft
