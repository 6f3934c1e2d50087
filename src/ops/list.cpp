#include "ops/list.h"

#include <algorithm>

#include "ops/control_flow.h"
#include "ops/shape.h"
#include "ops/slicing.h"

namespace regraft::ops {
namespace {

struct NewList {
  DType dtype;
  PartialShape element_shape;
  bool operator==(const NewList& other) const {
    return alike({dtype, element_shape}, {other.dtype, other.element_shape});
  }
  Attributes describe() const { return {{"dtype", dtype}, {"element_shape", element_shape}}; }
};

const Type& list_type(const InferArgs& op, int input = 0) {
  if (!op.input(input).is_list()) fail("expected a list, got {}", op.input(input));
  return op.input(input);
}

/// The type of a list after elements of type `element` were written to it.
Types with_elements(const Type& list, const Type& element) {
  const std::optional<Type> joined = join(list, {element.dtype, element.shape, list.length});
  if (!joined) unsupported("the elements of a list must have one dtype and rank, but a {} is given {}", list, element);
  return {*joined};
}

/// The shape that the optional operand gives, or else what the list's elements have in common.
Dims element_dims(const InferArgs& op, int shape_input) {
  const Type& list = list_type(op);
  if (op.count() > shape_input) return shape_operand(op, shape_input);
  if (!list.shape)
    fail("a list is read before anything is written to it, and the shape of its elements is not declared");
  return *list.shape;
}

Tensor to_position(Tensor list, const Operand& position) {
  const Tensor tensor = to_indices(graph_of(list), position);
  return tensor.has_rank() && tensor.rank() == 0 ? tensor : reshape(tensor, Shape{});
}

/// The gradient of a list, less the part that was overwritten.
Tensor erased(const VjpArgs& op, const Operand& count) {
  if (op.params<ListWrite>().accumulate) return op.grad();
  const Tensor holes = list_new(to_position(op.grad(), count), op.grad().dtype());
  return list_splice(op.grad(), op.input(1), holes, 0, count);
}

}  // namespace

constinit const OpDef list_new_op{
    .name = "list_new",
    .kind = OpKind::structural,
    .infer = [](const InferArgs& op) -> Types {
      return {{op.params<NewList>().dtype, op.params<NewList>().element_shape, shape_operand(op, 0)[0]}};
    },
};

constinit const OpDef list_size_op{
    .name = "list_size",
    .kind = OpKind::structural,
    .infer = [](const InferArgs& op) -> Types {
      list_type(op);
      return {Type::of(DType::int64, {})};
    },
    .elements = [](const InferArgs& op) -> std::optional<Dims> { return Dims{*op.input(0).length}; },
};

constinit const OpDef list_grow_op{
    .name = "list_grow",
    .kind = OpKind::structural,
    .infer = [](const InferArgs& op) -> Types {
      const Type& list = list_type(op);
      const Dim length = *list.length + op.sizes(1)[0];
      if (length.is_static() && length.size() < 0) fail("cannot shorten a list of {} elements by more", *list.length);
      return {{list.dtype, list.shape, length}};
    },
    .vjp = [](const VjpArgs& op) -> Tensors { return {list_grow(op.grad(), -op.input(1))}; },
};

constinit const OpDef list_get_op{
    .name = "list_get",
    .kind = OpKind::structural,
    .infer = [](const InferArgs& op) -> Types {
      return {{op.input(0).dtype, element_dims(op, 2)}};
    },
    .vjp = [](const VjpArgs& op) -> Tensors {
      return {list_set(op.take_accumulated(0), op.input(1), op.grad(), true)};
    },
};

constinit const OpDef list_set_op{
    .name = "list_set",
    .kind = OpKind::structural,
    .infer =
        [](const InferArgs& op) {
          if (op.input(2).is_list()) unsupported("lists of lists are not supported");
          return with_elements(list_type(op), op.input(2));
        },
    .vjp = [](const VjpArgs& op) -> Tensors {
      // Reading first lets the write happen in place.
      const Tensor element = list_get(op.grad(), op.input(1), shape_of(op.input(2)));
      return {erased(op, 1), {}, element};
    },
};

constinit const OpDef list_splice_op{
    .name = "list_splice",
    .kind = OpKind::structural,
    .infer = [](const InferArgs& op) { return with_elements(list_type(op), list_type(op, 2)); },
    .vjp = [](const VjpArgs& op) -> Tensors {
      Tensor source;
      if (op.wants(2))
        source = list_splice(op.take_accumulated(2), op.input(3), op.grad(), op.input(1), op.input(4), true);
      return {erased(op, op.input(4)), {}, source};
    },
};

constinit const OpDef list_stack_op{
    .name = "list_stack",
    .kind = OpKind::structural,
    .infer = [](const InferArgs& op) -> Types {
      Dims dims = element_dims(op, 1);
      dims.insert(dims.begin(), *op.input(0).length);
      return {{op.input(0).dtype, dims}};
    },
    .vjp = [](const VjpArgs& op) -> Tensors { return {list_unstack(op.grad())}; },
};

constinit const OpDef list_unstack_op{
    .name = "list_unstack",
    .kind = OpKind::structural,
    .infer = [](const InferArgs& op) -> Types {
      const Type& x = op.input(0);
      if (x.is_list() || x.rank() == 0) fail("cannot make a list of the rows of {}", x);
      return {{x.dtype, Dims(x.dims().begin() + 1, x.dims().end()), x.dim(0)}};
    },
    .vjp = [](const VjpArgs& op) -> Tensors {
      return {list_stack(op.grad(), dims_between(op.input(0), 1, op.input(0).rank()))};
    },
};

Tensor list_new(Tensor length, DType dtype, const PartialShape& element_shape) {
  return emit(list_new_op, {to_position(length, length)}, NewList{dtype, element_shape});
}

Tensor list_size(Tensor list) { return emit(list_size_op, {list}); }
Tensor list_grow(Tensor list, const Operand& count) { return emit(list_grow_op, {list, to_position(list, count)}); }

Tensor list_get(Tensor list, const Operand& position, Tensor shape) {
  Tensors inputs{list, to_position(list, position)};
  if (shape) inputs.push_back(to_vector(graph_of(list), shape));
  return emit(list_get_op, inputs);
}

Tensor list_set(Tensor list, const Operand& position, Tensor element, bool accumulate) {
  return emit(list_set_op, {list, to_position(list, position), element}, ListWrite{accumulate});
}

Tensor list_splice(Tensor list, const Operand& at, Tensor source, const Operand& from, const Operand& count,
                   bool accumulate) {
  return emit(list_splice_op, {list, to_position(list, at), source, to_position(list, from), to_position(list, count)},
              ListWrite{accumulate});
}

Tensor list_stack(Tensor list, Tensor element_shape) {
  return emit(list_stack_op, element_shape ? Tensors{list, to_vector(graph_of(list), element_shape)} : Tensors{list});
}

Tensor list_unstack(Tensor x) { return emit(list_unstack_op, {x}); }
Tensor list_push(Tensor list, Tensor element) { return list_set(list_grow(list, 1), -1, element); }
Tensor list_zeros_like(Tensor list) { return list_new(list_size(list), list.dtype()); }
Tensor list_add(Tensor a, Tensor b) { return list_splice(a, 0, b, 0, list_size(b), true); }

Tensor list_concatenate(Tensor list, int64_t axis) {
  ir::Graph& graph = graph_of(list);
  const Dims& dims = list->type().dims();
  axis = wrap_axis(axis, list.rank());
  if (std::ranges::none_of(dims, &Dim::is_unknown))
    return merge_axes(moveaxis(list_stack(list), 0, axis), axis, axis + 2);

  // The elements may differ in length: measure them, then add each to its place.
  const Tensor count = list_size(list);
  const Tensor zero = to_indices(graph, 0);
  const Tensor total = repeat(count, {zero}, [&](Tensor i, const Tensors& sum) -> Tensors {
    return {sum[0] + dim_of(list_get(list, i), axis)};
  })[0];
  const Tensor first = list_get(list, 0);
  const Sizes shape{dims_between(first, 0, axis), total, dims_between(first, axis + 1, first.rank())};
  return repeat(count, {full(graph, shape, 0, list.dtype()), zero}, [&](Tensor i, const Tensors& state) -> Tensors {
    const Tensor part = list_get(list, i);
    const Tensor end = state[1] + dim_of(part, axis);
    return {slice_add(state[0], {state[1]}, {end}, {axis}, {}, part), end};
  })[0];
}

Tensor list_split(Tensor x, Tensor lengths, int64_t axis) {
  lengths = to_indices(graph_of(x), lengths);
  x = require(x, equal(sum(lengths), dim_of(x, axis)) & all(lengths >= 0),
              text("the lengths of the parts do not add up to axis {} of {}", axis, x->type()));
  const Tensor count = dim_of(lengths, 0);
  const Tensor ends = cumsum(lengths, 0);
  return repeat(count, {list_new(count, x.dtype())}, [&](Tensor i, const Tensors& parts) -> Tensors {
    const Tensor end = take(ends, i);
    return {list_set(parts[0], i, slice(x, {end - take(lengths, i)}, {end}, {axis}))};
  })[0];
}

}  // namespace regraft::ops
