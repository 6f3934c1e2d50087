#include "ops/shape.h"

#include <algorithm>

#include "ops/batching.h"
#include "ops/elementwise.h"

namespace regraft::ops {
namespace {

std::optional<Dims> same_elements(const InferArgs& op) { return op.facts(0).symbolic_elements(); }

Types infer_reshape(const InferArgs& op) {
  const Type& x = op.input(0);
  Type result{x.dtype, op.sizes(1)};
  const Dim total = x.shape ? x.element_count() : Dim::unknown();
  const auto mismatch = [&] { fail("cannot reshape {} to {}", x, op.sizes(1)); };

  Dim* open = nullptr;
  Dim rest = 1;
  for (Dim& size : *result.shape) {
    if (size == -1 && !open) {
      open = &size;
    } else if (size.is_static() && size.size() < 0) {
      mismatch();
    } else {
      rest = rest * size;
    }
  }
  if (open && rest == 0) mismatch();
  if (open) *open = total / rest;
  if (!compatible(result.element_count(), total)) mismatch();
  const auto is_not_one = [](const Dim& size) { return size.is_static() && size != 1; };
  if (result.element_count() == 1 && x.shape && std::ranges::any_of(*x.shape, is_not_one)) mismatch();
  if (result.is_static()) element_count(result.static_shape());  // Refuses a count that overflows.
  return {result};
}

/// Checks that `from` can be broadcast to `to`.
void check_broadcast(const Dims& from, const Dims& to) {
  const auto fits = [](const Dim& a, const Dim& b) { return a == 1 || compatible(a, b); };
  if (from.size() > to.size() || !std::equal(from.rbegin(), from.rend(), to.rbegin(), fits)) {
    fail("the shape {} does not broadcast to {}", from, to);
  }
}

Tensor tile_ranked(Tensor x, Tensor counts) {
  const int64_t missing = counts->type().dim(0).size() - x.rank();
  if (missing > 0) x = expand_dims(x, axis_range(0, missing));
  if (missing < 0) counts = to_vector(graph_of(x), {Array(Shape(-missing, 1)), counts});

  // [a, b] is broadcast to [repeats, a, repeats, b].
  Axes copies;
  std::vector<Operand> interleaved;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    copies.push_back(2 * axis);
    interleaved.insert(interleaved.end(), {take(counts, axis), dim_of(x, axis)});
  }
  return reshape(broadcast_to(expand_dims(x, copies), Sizes(interleaved)), counts * shape_of(x));
}

}  // namespace

// Both are structural because they also pass lists. Simplification removes them.
// An identity may pass several values: a composite turns into one when it is decomposed in place.
constinit const OpDef identity_op{
    .name = "identity",
    .kind = OpKind::structural,
    .vjp = [](const VjpArgs& op) -> Tensors {
      Tensors grads;
      for (int i = 0; i < op.count(); ++i) grads.push_back(op.grad(i));
      return grads;
    },
    .batch = [](const BatchArgs& op) { return op.count() == 1 ? Tensors{identity(op.input(0))} : Tensors{}; },
    .expand = [](const ir::Node&, const Tensors& inputs, Lowerer&) -> Tensors {
      Tensors outputs;
      for (const Tensor input : inputs) outputs.push_back(identity(input));
      return outputs;
    },
};

constinit const OpDef stop_gradient_op{
    .name = "stop_gradient",
    .kind = OpKind::structural,
    .batch = [](const BatchArgs& op) -> Tensors { return {stop_gradient(op.input(0))}; },
    .expand = [](const ir::Node&, const Tensors& inputs, Lowerer&) -> Tensors { return {stop_gradient(inputs[0])}; },
    .differentiable = Operands::none(),
};

constinit const OpDef shape_of_op{
    .name = "shape_of",
    .infer = [](const InferArgs& op) -> Types {
      return {{DType::int64, Dims{op.input(0).shape ? Dim(op.input(0).rank()) : Dim::unknown()}}};
    },
    .elements = [](const InferArgs& op) { return op.input(0).shape; },
    .differentiable = Operands::none(),
};

constinit const OpDef iota_op{
    .name = "iota",
    .infer = [](const InferArgs& op) -> Types {
      if (op.input(0).rank() != 0) fail("expected a scalar count, got {}", op.input(0));
      return {{DType::int64, shape_operand(op, 0)}};
    },
    .shape_operands = {0},
};

constinit const OpDef reshape_op{
    .name = "reshape",
    .kind = OpKind::view,
    .infer = infer_reshape,
    .vjp = [](const VjpArgs& op) -> Tensors { return {reshape(op.grad(), shape_of(op.input(0)))}; },
    .batch = [](const BatchArgs& op) -> Tensors {
      const Tensor x = op.input(0);
      const Tensor shape = op.input(1);
      // With no rows, the size that is left open could be any.
      const Tensor rest = truncate_divide(count_over(x, axis_range(1, x.rank())), maximum(abs(prod(shape)), 1));
      return {reshape(x, {op.rows(), where(shape < 0, rest, shape)})};
    },
    .elements = same_elements,
    .shape_operands = {1},
};

constinit const OpDef expand_dims_op{
    .name = "expand_dims",
    .kind = OpKind::view,
    .infer = [](const InferArgs& op) -> Types {
      Dims dims = op.input(0).dims();
      for (const int64_t axis : op.params<OnAxes>().axes)
        dims.insert(dims.begin() + wrap_axis(axis, static_cast<int>(dims.size()) + 1), 1);
      return {{op.input(0).dtype, dims}};
    },
    .vjp = [](const VjpArgs& op) -> Tensors { return {squeeze(op.grad(), op.params<OnAxes>().axes)}; },
    .batch = batch_on_next_axes<OnAxes>,
    .elements = same_elements,
};

constinit const OpDef squeeze_op{
    .name = "squeeze",
    .kind = OpKind::view,
    .infer = [](const InferArgs& op) -> Types {
      const Type& x = op.input(0);
      const Axes axes = normalize_axes(op.params<OnAxes>().axes, x.rank());
      Dims dims;
      for (int axis = 0; axis < x.rank(); ++axis) {
        if (!std::ranges::binary_search(axes, axis)) {
          dims.push_back(x.dim(axis));
        } else if (!compatible(x.dim(axis), 1)) {
          fail("cannot remove axis {} of {}, whose size is not 1", axis, x);
        }
      }
      return {{x.dtype, dims}};
    },
    .vjp = [](const VjpArgs& op) -> Tensors { return {expand_dims(op.grad(), op.params<OnAxes>().axes)}; },
    .batch = batch_on_next_axes<OnAxes>,
    .elements = same_elements,
};

constinit const OpDef transpose_op{
    .name = "transpose",
    .infer = [](const InferArgs& op) -> Types {
      const Type& x = op.input(0);
      const Axes& order = op.params<OnAxes>().axes;
      if (!x.shape) return {{x.dtype, Dims(order.size(), Dim::unknown())}};
      if (x.rank() != std::ssize(order)) fail("the order {} does not fit {}", order, x);
      Dims dims;
      for (const int64_t axis : order) dims.push_back(x.dim(axis));
      return {{x.dtype, dims}};
    },
    .vjp = [](const VjpArgs& op) -> Tensors {
      return {transpose(op.grad(), inverse_permutation(op.params<OnAxes>().axes))};
    },
    .batch = [](const BatchArgs& op) -> Tensors {
      Axes order = after_batch(op.params<OnAxes>().axes);
      order.insert(order.begin(), 0);
      return {transpose(op.input(0), order)};
    },
    .elements = same_elements,
};

constinit const OpDef broadcast_to_op{
    .name = "broadcast_to",
    .infer = [](const InferArgs& op) -> Types {
      const Dims dims = shape_operand(op, 1);
      if (op.input(0).shape) check_broadcast(op.input(0).dims(), dims);
      return {{op.input(0).dtype, dims}};
    },
    .vjp = [](const VjpArgs& op) -> Tensors { return {sum_like(op.grad(), op.input(0))}; },
    .batch = [](const BatchArgs& op) -> Tensors {
      return {broadcast_to(op.aligned(0), {op.rows(), op.input(1)})};
    },
    .shape_operands = {1},
};

constinit const OpDef sum_to_op{
    .name = "sum_to",
    .infer = [](const InferArgs& op) -> Types {
      const Dims dims = shape_operand(op, 1);
      check_broadcast(dims, op.input(0).dims());
      return {{op.input(0).dtype, dims}};
    },
    .vjp = [](const VjpArgs& op) -> Tensors { return {broadcast_to(op.grad(), shape_of(op.input(0)))}; },
    .batch = [](const BatchArgs& op) -> Tensors {
      const Array ones(Shape(op.row().input(0).rank() - op.row().output().rank(), 1));
      return {reshape(sum_to(op.input(0), {op.rows(), ones, op.input(1)}), {op.rows(), op.input(1)})};
    },
    .shape_operands = {1},
};

Tensor identity(Tensor x) { return emit_typed(graph_of(x), {.def = &identity_op}, {x}, {x->facts()}).output(); }

Tensor stop_gradient(Tensor x) {
  return emit_typed(graph_of(x), {.def = &stop_gradient_op}, {x}, {x->facts()}).output();
}

Tensor shape_of(Tensor x) { return emit(shape_of_op, {x}); }
Tensor dim_of(Tensor x, int64_t axis) { return take(shape_of(x), x.has_rank() ? wrap_axis(axis, x.rank()) : axis); }
Tensor dims_of(Tensor x, const Axes& axes) { return take(shape_of(x), Array(axes)); }
Tensor dims_between(Tensor x, int64_t first, int64_t end) { return dims_of(x, axis_range(first, end)); }
Tensor count_over(Tensor x, const Axes& axes) { return prod(dims_of(x, axes)); }

Tensor iota(Tensor count) { return emit(iota_op, {to_indices(graph_of(count), count)}); }
Tensor iota_along(Tensor x, int64_t axis) { return align_with_axis(iota(dim_of(x, axis)), axis, x.rank()); }

Tensor arange(const Operand& start, const Operand& stop, const Operand& step) {
  const Tensors x = unify({start, stop, step});
  const DType dtype = x[0].dtype();
  if (x[2]->known() && x[2]->known().to_doubles() == std::vector{0.0}) fail("the step of a range cannot be zero");
  // The distance between two integers need not fit their dtype.
  const auto wide = [&](int i) { return is_float(dtype) ? x[i] : to_tensor(graph_of(x[i]), x[i], DType::int64); };
  const Tensor span = wide(1) - wide(0);
  Tensor count;
  if (is_float(dtype)) {
    count = cast(ceil(span / x[2]), DType::int64);
  } else if (step.literal() && step.literal().to_integers() == Shape{1}) {
    count = span;  // Keeps a symbolic length.
  } else {
    count = -floor_divide(-span, wide(2));
  }
  return x[0] + cast(iota(maximum(count, 0)), dtype) * x[2];
}

Tensor reshape(Tensor x, const Sizes& shape) { return emit(reshape_op, {x, to_vector(graph_of(x), shape)}); }
Tensor broadcast_to(Tensor x, const Sizes& shape) { return emit(broadcast_to_op, {x, to_vector(graph_of(x), shape)}); }
Tensor sum_to(Tensor x, const Sizes& shape) { return emit(sum_to_op, {x, to_vector(graph_of(x), shape)}); }
Tensor sum_like(Tensor x, Tensor like) {
  return x->type().dims() == like->type().dims() ? x : sum_to(x, shape_of(like));
}

Tensor full(ir::Graph& graph, const Sizes& shape, const Operand& value, DType dtype) {
  return broadcast_to(to_tensor(graph, value, dtype), shape);
}

Tensor full_like(Tensor x, const Operand& value) {
  return when_ranked("full_like", {stop_gradient(x), to_tensor(graph_of(x), value, x.dtype())}, x.dtype(),
                     [](const Tensors& in) { return broadcast_to(in[1], shape_of(in[0])); });
}

Tensor zeros_like(Tensor x) { return full_like(x, 0); }
Tensor ones_like(Tensor x) { return full_like(x, 1); }

Tensor expand_dims(Tensor x, const Axes& axes) {
  return when_ranked("expand_dims", {x}, x.dtype(), [axes](const Tensors& in) {
    return emit(expand_dims_op, in, OnAxes{normalize_axes(axes, in[0].rank() + static_cast<int>(axes.size()))});
  });
}

Tensor squeeze(Tensor x, const Axes& axes) {
  return when_ranked("squeeze", {x}, x.dtype(), [axes](const Tensors& in) {
    return emit(squeeze_op, in, OnAxes{normalize_axes(axes, in[0].rank())});
  });
}

Tensor merge_axes(Tensor x, int64_t first, int64_t end) {
  return reshape(x, {dims_between(x, 0, first), count_over(x, axis_range(first, end)), dims_between(x, end, x.rank())});
}

Tensor flatten_2d(Tensor x, int64_t axis) {
  if (axis != x.rank()) axis = wrap_axis(axis, x.rank());
  return reshape(x, {count_over(x, axis_range(0, axis)), count_over(x, axis_range(axis, x.rank()))});
}

Tensor align_with_axis(Tensor vector, int64_t axis, int rank) {
  if (vector.rank() != 1) fail("expected a vector, got {}", vector);
  Axes others = axis_range(0, rank);
  others.erase(others.begin() + wrap_axis(axis, rank));
  return expand_dims(vector, others);
}

Tensor transpose(Tensor x, const Axes& order) {
  const int rank = static_cast<int>(order.size());
  normalize_axes(order, rank);
  Axes wrapped;
  for (const int64_t axis : order) wrapped.push_back(wrap_axis(axis, rank));
  return emit(transpose_op, {x}, OnAxes{wrapped});
}

Tensor swapaxes(Tensor x, int64_t a, int64_t b) {
  return when_ranked("swapaxes", {x}, x.dtype(), [a, b](const Tensors& in) {
    const int rank = in[0].rank();
    Axes order = axis_range(0, rank);
    std::swap(order[wrap_axis(a, rank)], order[wrap_axis(b, rank)]);
    return transpose(in[0], order);
  });
}

Tensor moveaxis(Tensor x, int64_t from, int64_t to) {
  return when_ranked("moveaxis", {x}, x.dtype(), [from, to](const Tensors& in) {
    const int rank = in[0].rank();
    Axes order = axis_range(0, rank);
    order.erase(order.begin() + wrap_axis(from, rank));
    order.insert(order.begin() + wrap_axis(to, rank), wrap_axis(from, rank));
    return transpose(in[0], order);
  });
}

Tensor tile(Tensor x, const Sizes& repeats) {
  return when_ranked("tile", {x, to_vector(graph_of(x), repeats)}, x.dtype(),
                     [](const Tensors& in) { return tile_ranked(in[0], in[1]); });
}

Axes inverse_permutation(const Axes& order) {
  Axes inverse(order.size());
  for (size_t i = 0; i < order.size(); ++i) inverse[order[i]] = static_cast<int64_t>(i);
  return inverse;
}

}  // namespace regraft::ops
