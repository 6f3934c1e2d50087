// Reading and changing shapes, and making tensors from them.
#include <algorithm>

#include "formats/tf/lower/common.h"
#include "formats/tf/lower/ragged.h"
#include "nn/axes.h"

namespace regraft::tf {
namespace {

using namespace ops;

Tensor shape(const TfNode& n) {
  const Tensor x = n.input(0);
  return as_index_type(n, is_batch_of_variants(n, 0) ? expand_dims(list_size(x), {0}) : shape_of(x), "out_type");
}

Tensor size(const TfNode& n) { return as_index_type(n, prod(shape_of(n.input(0))), "out_type"); }
Tensor rank_of(Tensor x) { return cast(dim_of(shape_of(x), 0), DType::int32); }

Tensors shape_n(const TfNode& n) {
  Tensors shapes;
  for (const Tensor x : n.inputs()) shapes.push_back(as_index_type(n, shape_of(x), "out_type"));
  return shapes;
}

Tensor ensure_shape(const TfNode& n) {
  const Tensor x = n.input(0);
  const auto expected = n.attr<PartialShape>("shape");
  if (!expected) return identity(x);
  const std::string message = text("expected a tensor of shape {}, got {}", *expected, x->type());
  if (!compatible(x->type(), Type{x.dtype(), expected})) fail("{}", message);
  std::vector<Operand> sizes;
  for (int64_t axis = 0; axis < std::ssize(*expected); ++axis) {
    const Dim& size = (*expected)[axis];
    if (size.is_static()) require(x, equal(dim_of(x, axis), size.size()), message);
    sizes.push_back(size.is_static() ? Operand(size.size()) : dim_of(x, axis));
  }
  return reshape(x, Sizes(sizes));
}

Tensor reshape_to(Tensor x, Tensor shape) { return reshape(x, of_known_length(shape)); }
Tensor broadcast(Tensor x, Tensor shape) { return broadcast_to(x, of_known_length(shape)); }
Tensor add_axis(Tensor x, Tensor axis) { return expand_dims_at(x, to_scalar(axis)); }
Tensor permute(Tensor x, Tensor order) { return transpose(x, axes_of(order, x.rank())); }

Tensor remove_axes(const TfNode& n) {
  const Axes axes = n.attr("squeeze_dims", Axes{});
  return axes.empty() ? squeeze_all(n.input(0)) : squeeze(n.input(0), axes);
}

Tensor repeat_blocks(Tensor x, Tensor multiples) {
  merge_dims(with_rank(multiples, 1, "the multiples")->type().dim(0), x.rank(), "the numbers of multiples and of axes");
  return tile(x, multiples);
}

Tensor fill(Tensor shape, Tensor value) { return broadcast(reshape(value, Shape{}), shape); }
Tensor empty(const TfNode& n) { return full(n.graph(), n.input(0), 0, n.dtype("dtype")); }
Tensor zeros(Tensor x) { return x->type().is_list() ? list_zeros_like(x) : zeros_like(x); }

Tensor range(const TfNode& n) {
  const Tensor start = n.input(0);
  const Tensor limit = n.input(1);
  const Tensor step = n.input(2);
  // A literal step of 1 keeps the length symbolic.
  const bool counts = is_integer(step.dtype()) && step->known() && step->known().to_integers() == Shape{1};
  const Tensor valid = counts ? start <= limit : ((step > 0) & (start <= limit)) | ((step < 0) & (start >= limit));
  require(start, valid, "the step of a range must lead from its start towards its limit");
  return arange(start, limit, counts ? Operand(1) : step);
}

Tensor lin_space(const TfNode& n) {
  const Tensor start = n.input(0);
  const Tensor count = scalar_index(n.input(2));
  const Tensor position = iota(count);
  const Tensor spaced = start + position * ((n.input(1) - start) / maximum(count - 1, 1));
  return where(equal(position, maximum(count - 1, 1)), n.input(1), spaced);
}

Tensor encode_one_hot(const TfNode& n) {
  const Tensor hot = one_hot(n.input(0), scalar_index(n.input(1)), DType::boolean);
  return where(moveaxis(hot, -1, n.attr("axis", -1)), n.input(2), n.input(3));
}

/// The two shapes that are the node's inputs, made equally long by leading ones.
std::pair<Tensor, Tensor> aligned_shapes(const TfNode& n) {
  const Tensor rank = maximum(dim_of(n.input(0), 0), dim_of(n.input(1), 0));
  const auto aligned = [&](Tensor shape) {
    return concatenate({full(n.graph(), rank - dim_of(shape, 0), 1, shape.dtype()), shape});
  };
  const Tensor a = aligned(n.input(0));
  const Tensor b = aligned(n.input(1));
  require(a, all(equal(a, b) | equal(a, 1) | equal(b, 1)), "the shapes do not broadcast");
  return {a, b};
}

Tensor broadcast_args(const TfNode& n) {
  const auto [a, b] = aligned_shapes(n);
  return where(equal(a, 1), b, a);
}

/// For each shape, the axes to sum its gradient over: those where it has a 1, unless the shapes are the same.
Tensors broadcast_gradient_args(const TfNode& n) {
  const auto [a, b] = aligned_shapes(n);
  const Tensor differ = any(not_equal(a, b)) | not_equal(dim_of(n.input(0), 0), dim_of(n.input(1), 0));
  const auto axes = [&](Tensor shape) { return cast(squeeze(argwhere(equal(shape, 1) & differ), {1}), shape.dtype()); };
  return {axes(a), axes(b)};
}

Tensor invert_permutation(Tensor order) {
  const Tensor positions = cast(iota(dim_of(order, 0)), order.dtype());
  const Tensor inverse = put(full_like(order, -1), checked_indices(order), positions, 0, Combine::replace);
  return require(inverse, all(inverse >= 0), "the input is not a permutation");
}

Tensor unravel_index(Tensor offsets, Tensor sizes) {
  require(offsets, all((offsets >= 0) & (offsets < prod(sizes))), "an index is out of range");
  const Tensor column = extend_to_rank(with_rank(sizes, 1, "the sizes"), offsets.rank() + 1);
  return truncate_divide(offsets, running_product(column, 0, true, true)) % column;
}

constexpr Lowering kShapes[] = {
    {"Shape VariableShape", shape, kNoInputs},
    {"ShapeN", shape_n, kNoInputs, "output*N"},
    {"Size", size, kNoInputs},
    {"Rank", unary<rank_of>, kNoInputs},
    {"EnsureShape", ensure_shape},
    {"Reshape", binary<reshape_to>},
    {"ExpandDims", binary<add_axis>},
    {"Squeeze", remove_axes},
    {"Transpose", binary<permute>},
    {"ConjugateTranspose", [](const TfNode& n) { return conj(permute(n.input(0), n.input(1))); }},
    {"BroadcastTo", binary<broadcast>},
    {"Tile", binary<repeat_blocks>},
    {"Fill", binary<fill>},
    {"Empty", empty},
    {"ZerosLike", unary<zeros>, kNoInputs},
    {"OnesLike", unary<ones_like>, kNoInputs},
    {"Range", range},
    {"LinSpace", lin_space},
    {"OneHot", encode_one_hot},
    {"BroadcastArgs", broadcast_args},
    {"BroadcastGradientArgs", broadcast_gradient_args, kNoInputs, "r0 r1"},
    {"InvertPermutation", unary<invert_permutation>},
    {"UnravelIndex", binary<unravel_index>},
};

}  // namespace

Lowerings shape_lowerings() { return kShapes; }

}  // namespace regraft::tf
