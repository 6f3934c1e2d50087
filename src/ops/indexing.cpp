#include "ops/indexing.h"

#include "array/index_math.h"
#include "ops/batching.h"
#include "ops/cases.h"
#include "ops/shape.h"
#include "ops/slicing.h"

namespace regraft::ops {
namespace {

Type taken_type(const Type& x, const Type& indices, int axis) {
  Dims dims = x.dims();
  dims.insert(dims.erase(dims.begin() + wrap_axis(axis, x.rank())), indices.dims().begin(), indices.dims().end());
  return {x.dtype, dims};
}

Type taken_along_type(const Type& x, const Type& indices, int axis) {
  if (x.rank() != indices.rank()) fail("expected indices with the rank of {}, got {}", x, indices);
  axis = wrap_axis(axis, x.rank());
  for (int k = 0; k < x.rank(); ++k) {
    const Dim room = x.dim(k) - indices.dim(k);
    if (k != axis && room.is_static() && room.size() < 0)
      fail("the indices {} are larger than {} on axis {}", indices, x, k);
  }
  return {x.dtype, indices.shape};
}

std::optional<Dims> taken_elements(const InferArgs& op) {
  const std::optional<Dims> all = op.facts(0).symbolic_elements();
  if (!all || !op.facts(1).known) return std::nullopt;
  Dims taken;
  for (const int64_t index : op.facts(1).known.to_integers())
    taken.push_back((*all)[checked_index(index, std::ssize(*all))]);
  return taken;
}

template <Type (*Taken)(const Type&, const Type&, int)>
Types infer_put(const InferArgs& op) {
  const Type expected = Taken(op.input(0), op.input(1), op.params<Put>().axis);
  if (!compatible(expected, op.input(2))) fail("expected updates of type {}, got {}", expected, op.input(2));
  return {op.input(0)};
}

Tensor serial_numbers(Tensor x) { return reshape(iota(prod(shape_of(x))), shape_of(x)); }

/// For indices into an axis of this size.
Tensor is_last_of_its_value(Tensor indices, Tensor size) {
  constexpr int64_t kMostPaired = 128;
  const Tensor serial = serial_numbers(indices);
  if (const Dim count = indices->type().element_count(); !count.is_static() || count.size() > kMostPaired || count == 0)
    return equal(
        take(put(full(graph_of(size), {size}, 0, DType::int64), indices, serial, 0, Combine::replace), indices),
        serial);
  // A table as long as the axis would make a loop that fills a buffer quadratic.
  const Tensor places = where(indices < 0, indices + size, indices);
  const Tensor is_same = equal(expand_dims(places, {-1}), reshape(places, {-1}));
  return equal(max(where(is_same, reshape(serial, {-1}), 0), Axes{-1}), serial);
}

/// The derivative of either kind of put, given the ops that read and write the same places.
Tensors put_vjp(const VjpArgs& op, const OpDef& reader, const OpDef& writer) {
  const Put params = op.params<Put>();
  const Tensor base = op.input(0);
  const Tensor indices = op.input(1);
  const Tensor updates = op.input(2);
  const Tensor g = op.grad();
  const auto read = [&](Tensor x) { return emit(reader, {x, indices}, OnAxis{params.axis}); };
  const auto write = [&](Tensor x, Tensor values, Combine combine) {
    return emit(writer, {x, indices, values}, Put{params.axis, combine});
  };

  switch (params.combine) {
    case Combine::add: return {g, {}, read(g)};
    case Combine::replace: {
      // An update that a later one overwrote has no effect.
      Tensor arrived = read(g);
      if (&writer == &put_along_axis_op) {
        const Tensor serial = serial_numbers(indices);
        const Tensor winners = write(full(graph_of(g), shape_of(base), 0, DType::int64), serial, Combine::replace);
        arrived = where(equal(read(winners), serial), arrived, 0);
      } else if (indices->type().element_count() != 1) {
        const Axes inner = axis_range(params.axis + 1 - base.rank(), 0);
        arrived = where(expand_dims(is_last_of_its_value(indices, dim_of(base, params.axis)), inner), arrived, 0);
      }
      return {write(g, zeros_like(updates), Combine::replace), {}, arrived};
    }
    case Combine::multiply: {
      // The product of the other factors, without dividing by a zero.
      const Tensor is_zero = cast(equal(updates, 0), updates.dtype());
      const Tensor nonzero = where(equal(updates, 0), 1, updates);
      const Tensor other_zeros = read(write(zeros_like(base), is_zero, Combine::add)) - is_zero;
      const Tensor others = read(g * write(base, nonzero, Combine::multiply)) / nonzero;
      return {write(g, updates, Combine::multiply), {}, where(other_zeros > 0, 0, others)};
    }
    default: {
      // All that equal the extreme share the gradient.
      const Tensor base_wins = equal(base, op.output());
      const Tensor update_wins = equal(updates, read(op.output()));
      const Tensor share = g / write(cast(base_wins, g.dtype()), cast(update_wins, g.dtype()), Combine::add);
      return {where(base_wins, share, 0), {}, where(update_wins, read(share), 0)};
    }
  }
}

/// How many axes each row of coordinates addresses.
int64_t coordinate_count(Tensor coordinates, int64_t available) {
  const Dim& known = coordinates->type().dim(-1);
  const int64_t count =
      known.is_static() ? known.size() : case_of(dim_of(coordinates, -1), available + 1, "the number of coordinates");
  if (count > available) fail("{} has {} coordinates for only {} axes", coordinates, count, available);
  return count;
}

Tensor triangle(Tensor x, const Operand& diagonal, bool upper) {
  const Tensors inputs{x, to_indices(graph_of(x), diagonal), to_tensor(graph_of(x), 0, x.dtype())};
  return when_ranked(upper ? "triu" : "tril", inputs, x.dtype(), [upper](const Tensors& in) {
    const Tensor offset = iota_along(in[0], -1) - iota_along(in[0], -2);
    return where(upper ? offset >= in[1] : offset <= in[1], in[0], in[2]);
  });
}

Tensor gather_broadcasting(Tensor x, Tensor positions, int64_t axis) {
  if (positions.rank() != x.rank()) fail("expected indices with the rank of {}, got {}", x, positions);
  const Tensor on_axis = equal(constant(graph_of(x), Array(axis_range(0, x.rank()))), wrap_axis(axis, x.rank()));
  const Tensor common = where(equal(shape_of(x), 1), shape_of(positions), shape_of(x));
  return gather_elements(broadcast_to(x, where(on_axis, shape_of(x), common)),
                         broadcast_to(positions, where(on_axis, shape_of(positions), common)), axis);
}

/// A scalar is written to every place, and of a larger source only the corner that `index` covers is read.
Tensor scatter_with(Combine combine, Tensor x, int64_t axis, const Operand& index, const Operand& src) {
  const Tensors inputs{x, to_indices(graph_of(x), index), to_tensor(graph_of(x), src, x.dtype())};
  return when_ranked("scatter", inputs, x.dtype(), [=](const Tensors& in) {
    const int rank = in[1].rank();
    if (in[2].rank() != 0 && in[2].rank() != rank) fail("expected a scalar or the rank of {}, got {}", in[1], in[2]);
    const Tensor shape = shape_of(in[1]);
    const Tensor updates =
        in[2].rank() == 0 ? broadcast_to(in[2], shape) : slice(in[2], Shape(rank), shape, axis_range(0, rank));
    return put_along_axis(in[0], in[1], updates, axis, combine);
  });
}

/// The first operand with its rows joined to an axis, and where the rows' own indices into that axis then lead.
std::pair<Tensor, Tensor> join_rows_to_axis(const BatchArgs& op, int axis) {
  const Tensor x = op.stacked(0);
  const Tensor indices = op.input(1);
  const Tensor row = broadcast_to(expand_dims(iota(op.rows()), axis_range(1, indices.rank())), shape_of(indices));
  const Tensor sizes = to_vector(graph_of(x), {op.rows(), dim_of(x, axis + 1)});
  return {merge_axes(moveaxis(x, 0, axis), axis, axis + 2), ravel_index(stack({row, indices}, -1), sizes)};
}

}  // namespace

Attributes Put::describe() const {
  constexpr const char* kNames[] = {"replace", "add", "multiply", "maximum", "minimum"};
  return {{"axis", int64_t{axis}}, {"combine", std::string(kNames[static_cast<int>(combine)])}};
}

constinit const OpDef take_op{
    .name = "take",
    .infer = [](const InferArgs& op) -> Types {
      return {taken_type(op.input(0), op.input(1), op.params<OnAxis>().axis)};
    },
    .vjp = [](const VjpArgs& op) -> Tensors {
      return {put(op.take_accumulated(0), op.input(1), op.grad(), op.params<OnAxis>().axis, Combine::add)};
    },
    .batch = [](const BatchArgs& op) -> Tensors {
      const int axis = op.params<OnAxis>().axis;
      if (!op.is_batched(1)) return {take(op.input(0), op.input(1), axis + 1)};
      const auto [x, indices] = op.is_batched(0) ? join_rows_to_axis(op, axis) : std::pair(op.input(0), op.input(1));
      return {moveaxis(take(x, indices, axis), axis, 0)};
    },
    .elements = taken_elements,
};

constinit const OpDef take_along_axis_op{
    .name = "take_along_axis",
    .infer = [](const InferArgs& op) -> Types {
      return {taken_along_type(op.input(0), op.input(1), op.params<OnAxis>().axis)};
    },
    .vjp = [](const VjpArgs& op) -> Tensors {
      return {put_along_axis(op.take_accumulated(0), op.input(1), op.grad(), op.params<OnAxis>().axis, Combine::add)};
    },
    .batch = batch_on_next_axis<OnAxis>,
};

constinit const OpDef put_op{
    .name = "put",
    .infer = infer_put<taken_type>,
    .vjp = [](const VjpArgs& op) { return put_vjp(op, take_op, put_op); },
    .batch = [](const BatchArgs& op) -> Tensors {
      const auto [axis, combine] = op.params<Put>();
      if (!op.is_batched(1)) return {put(op.stacked(0), op.input(1), op.stacked(2), axis + 1, combine)};
      const auto [joined, indices] = join_rows_to_axis(op, axis);
      const Tensor written = put(joined, indices, moveaxis(op.stacked(2), 0, axis), axis, combine);
      return {moveaxis(reshape(written, shape_of(moveaxis(op.stacked(0), 0, axis))), axis, 0)};
    },
};

constinit const OpDef put_along_axis_op{
    .name = "put_along_axis",
    .infer = infer_put<taken_along_type>,
    .vjp = [](const VjpArgs& op) { return put_vjp(op, take_along_axis_op, put_along_axis_op); },
    .batch = batch_on_next_axis<Put>,
};

constinit const OpDef ravel_index_op{
    .name = "ravel_index",
    .infer = [](const InferArgs& op) -> Types {
      Dims dims = op.input(0).dims();
      merge_dims(op.input(0).dim(-1), op.input(1).element_count(), "the numbers of coordinates and of axes");
      dims.pop_back();
      return {{DType::int64, dims}};
    },
};

// Taking the count as an operand means that no op's output size depends on anything but shape operands.
constinit const OpDef argwhere_op{
    .name = "argwhere",
    .infer = [](const InferArgs& op) -> Types {
      return {{DType::int64, Dims{op.sizes(1)[0], op.input(0).rank()}}};
    },
    .shape_operands = {1},
};

Tensor take(Tensor x, const Operand& indices, int64_t axis) {
  return when_ranked("take", {x, to_indices(graph_of(x), indices)}, x.dtype(),
                     [axis](const Tensors& in) { return emit(take_op, in, OnAxis{wrap_axis(axis, in[0].rank())}); });
}

Tensor gather_elements(Tensor x, Tensor indices, int64_t axis) {
  return when_ranked("take_along_axis", {x, to_indices(graph_of(x), indices)}, x.dtype(), [axis](const Tensors& in) {
    return emit(take_along_axis_op, in, OnAxis{wrap_axis(axis, in[0].rank())});
  });
}

Tensor take_along_axis(Tensor x, const Operand& indices, int64_t axis) {
  return when_ranked("take_along_axis", {x, to_indices(graph_of(x), indices)}, x.dtype(),
                     [axis](const Tensors& in) { return gather_broadcasting(in[0], in[1], axis); });
}

Tensor put(Tensor base, const Operand& indices, Tensor updates, int64_t axis, Combine combine) {
  return emit(put_op, {base, to_indices(graph_of(base), indices), updates}, Put{wrap_axis(axis, base.rank()), combine});
}

Tensor put_along_axis(Tensor base, Tensor indices, Tensor updates, int64_t axis, Combine combine) {
  return emit(put_along_axis_op, {base, to_indices(graph_of(base), indices), updates},
              Put{wrap_axis(axis, base.rank()), combine});
}

Tensor scatter(Tensor x, int64_t dim, const Operand& index, const Operand& src) {
  return scatter_with(Combine::replace, x, dim, index, src);
}

Tensor scatter_add(Tensor x, int64_t dim, const Operand& index, const Operand& src) {
  return scatter_with(Combine::add, x, dim, index, src);
}

Tensor ravel_index(Tensor coordinates, Tensor sizes) {
  return emit(ravel_index_op, {to_indices(graph_of(sizes), coordinates), sizes});
}

Tensor gather_nd(Tensor x, Tensor coordinates, int64_t batch_dims) {
  if (batch_dims < 0 || batch_dims >= coordinates.rank()) fail("{} cannot have {} batch axes", coordinates, batch_dims);
  const int64_t end = batch_dims + coordinate_count(coordinates, x.rank() - batch_dims);
  for (int axis = 0; axis < batch_dims; ++axis)
    merge_dims(x->type().dim(axis), coordinates->type().dim(axis), "the batch sizes");
  Tensor offsets = ravel_index(coordinates, dims_between(x, batch_dims, end));
  if (batch_dims > 0) {
    const Tensor batch = reshape(iota(count_over(x, axis_range(0, batch_dims))), dims_between(x, 0, batch_dims));
    const Tensor first = batch * count_over(x, axis_range(batch_dims, end));
    offsets = offsets + expand_dims(first, axis_range(batch_dims, offsets.rank()));
  }
  return take(merge_axes(x, 0, end), offsets);
}

Tensor scatter_nd(Tensor base, Tensor coordinates, Tensor updates, Combine combine) {
  const int64_t end = coordinate_count(coordinates, base.rank());
  const Tensor offsets = ravel_index(coordinates, dims_between(base, 0, end));
  return reshape(put(merge_axes(base, 0, end), offsets, updates, 0, combine), shape_of(base));
}

Tensor argwhere(Tensor x) {
  const Tensor mask = to_tensor(graph_of(x), x, DType::boolean);
  return when_ranked("argwhere", {mask}, DType::int64, [](const Tensors& in) {
    return emit(argwhere_op, {in[0], sum(in[0])});
  });
}

Tensor one_hot(Tensor indices, const Operand& depth, DType dtype) {
  ir::Graph& graph = graph_of(indices);
  return cast(equal(expand_dims(to_indices(graph, indices), {-1}), iota(to_indices(graph, depth))), dtype);
}

Tensor tril(Tensor x, const Operand& diagonal) { return triangle(x, diagonal, false); }
Tensor triu(Tensor x, const Operand& diagonal) { return triangle(x, diagonal, true); }

}  // namespace regraft::ops
