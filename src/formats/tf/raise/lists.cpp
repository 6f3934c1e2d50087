// Core lists as TensorLists. Both read a hole as zeros, but TensorFlow has no op that copies holes or makes new ones.
#include "formats/tf/raise/table.h"
#include "ir/order.h"

namespace regraft::tf {
namespace {

using namespace ops;

bool is_equal(Tensor scalar, int64_t value) { return known_integers(scalar) == Shape{value}; }

Tensor resized(Tensor list, Tensor length) { return list_grow(list, length - list_size(list)); }

/// A derivative has just read the element that it erases, with the shape that a hole would need.
Tensor element_at(Tensor list, Tensor position) {
  for (const ir::Node* user : list->users()) {
    if (user->is(list_get_op) && user->input(0) == list && user->input(1) == position) return user->output();
  }
  return list_get(list, position);
}

Tensor expand_splice(const ir::Node& node) {
  const Tensor list = node.input(0);
  const Tensor source = node.input(2);
  const Tensor count = node.input(4);
  const bool accumulate = node.params.as<ListWrite>().accumulate;
  const bool erases = source->produced_by(list_new_op) != nullptr;
  if (is_equal(count, 0) || (erases && accumulate)) return list;

  if (is_equal(node.input(1), 0) && is_equal(node.input(3), 0) && (accumulate || list->produced_by(list_new_op))) {
    const Tensor padded = resized(resized(source, count), list_size(list));
    return list->produced_by(list_new_op)
               ? padded
               : standard("AddN", {list, padded}, node.output()->type(), {{"N", int64_t{2}}});
  }
  // From here on, zeros stand in for holes. A list that has no type yet holds nothing else.
  if (!(erases ? list : source).has_rank()) return list;
  const auto copy = [&](Tensor target, Tensor to, Tensor from) {
    return list_set(target, to, erases ? zeros_like(element_at(target, to)) : list_get(source, from), accumulate);
  };
  if (is_equal(count, 1)) return copy(list, node.input(1), node.input(3));
  const Tensor at = from_start(node.input(1), list_size(list));
  const Tensor from = from_start(node.input(3), list_size(source));
  return repeat(count, {list},
                [&](Tensor i, const Tensors& state) -> Tensors { return {copy(state[0], at + i, from + i)}; })[0];
}

Tensor any_shape(ir::Graph& graph) { return narrow(graph, -1); }

/// The operand that tells TensorFlow the shape of a hole: the node's own, or what its type says, with -1 for the rest.
Tensor element_shape(const CoreNode& n, int shape_input, int first_axis) {
  if (n.count() > shape_input) return narrow(n.input(shape_input));
  const Dims& dims = n.type().dims();
  Shape sizes;
  for (size_t axis = first_axis; axis < dims.size(); ++axis)
    sizes.push_back(dims[axis].is_static() ? dims[axis].size() : -1);
  return narrow(n.graph(), Array(sizes));
}

Tensor list_op(const ir::Node& node, const std::string& op, const Tensors& inputs, Attributes attrs = {}) {
  attrs.emplace("element_dtype", node.output().dtype());
  return standard_node(node.graph(), op, inputs, std::move(attrs), {node.output()->type()})[0];
}

Tensor raise_new(const CoreNode& n) {
  return list_op(n.node(), "TensorListReserve", {any_shape(n.graph()), narrow(n.input(0))},
                 {{"shape_type", DType::int32}});
}

Tensor raise_unstack(const CoreNode& n) {
  return list_op(n.node(), "TensorListFromTensor", {n.input(0), any_shape(n.graph())}, {{"shape_type", DType::int32}});
}

Tensor raise_size(const CoreNode& n) {
  const Tensor length = standard_node(n.graph(), "TensorListLength", n.inputs(), {}, {Type::of(DType::int32, {})})[0];
  return cast(length, DType::int64);
}

Tensor raise_grow(const CoreNode& n) {
  const Tensors inputs{n.input(0), narrow(list_size(n.input(0)) + n.input(1))};
  return standard_node(n.graph(), "TensorListResize", inputs, {}, {n.type()})[0];
}

Tensor raise_get(const CoreNode& n) {
  const Tensor position = narrow(from_start(n.input(1), list_size(n.input(0))));
  return list_op(n.node(), "TensorListGetItem", {n.input(0), position, element_shape(n, 2, 0)});
}

Tensor raise_set(const CoreNode& n) {
  const Tensor list = n.input(0);
  const Tensor element = n.input(2);
  if (n.params<ListWrite>().accumulate) {
    return list_set(list, n.input(1), list_get(list, n.input(1), shape_of(element)) + element);
  }
  return list_op(n.node(), "TensorListSetItem", {list, narrow(from_start(n.input(1), list_size(list))), element});
}

Tensor raise_stack(const CoreNode& n) {
  Tensor shape = element_shape(n, 1, 1);
  // An empty list has no element to tell the unknown sizes.
  if (n.count() == 1) shape = where(list_size(n.input(0)) > 0, shape, maximum(shape, 0));
  return list_op(n.node(), "TensorListStack", {n.input(0), shape});
}

/// A tape grows by one element on each iteration.
Tensor as_push(const ir::Node& node) {
  const ir::Node* grow = node.input(0)->produced_by(list_grow_op);
  if (!grow || !is_equal(grow->input(1), 1) || !is_equal(node.input(1), -1)) return {};
  return list_op(node, "TensorListPushBack", {grow->input(0), node.input(2)});
}

constexpr Raising kListRaisings[] = {
    {&list_new_op, raise_new},     {&list_unstack_op, raise_unstack}, {&list_size_op, raise_size},
    {&list_grow_op, raise_grow},   {&list_get_op, raise_get},         {&list_set_op, raise_set},
    {&list_stack_op, raise_stack},
};

}  // namespace

void expand_splices(ir::Graph& lowered) {
  for (const ir::Node* node : ir::live_nodes(lowered)) {
    for (const ir::Region& region : node->regions) expand_splices(*region.graph);
    const CursorScope beside(*node);
    const Tensor replacement = node->is(list_splice_op) ? expand_splice(*node)
                               : node->is(list_set_op)  ? as_push(*node)
                                                        : Tensor();
    if (replacement) ir::replace_uses(node->output(), replacement);
  }
}

Raisings list_raisings() { return kListRaisings; }

}  // namespace regraft::tf
