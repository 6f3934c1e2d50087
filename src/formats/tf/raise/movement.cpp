// Shapes, broadcasts, slices and padding.
#include <algorithm>

#include "formats/tf/raise/table.h"

namespace regraft::tf {

using namespace ops;

namespace {

Tensor raise_shape_of(const CoreNode& n) { return n.as("Shape", n.inputs(), {{"out_type", DType::int64}}); }

Tensor raise_iota(const CoreNode& n) {
  ir::Graph& graph = n.graph();
  const Tensors inputs{to_indices(graph, 0), n.input(0), to_indices(graph, 1)};
  return standard_node(graph, "Range", inputs, {{"Tidx", DType::int64}}, {n.type()})[0];
}

/// The shape as a constant, which spares computing it, if a -1 can stand for all that is dynamic.
std::optional<Shape> fixed_shape(const Type& type) {
  Shape shape;
  for (const Dim& size : type.dims()) shape.push_back(size.is_static() ? size.size() : -1);
  const auto open = std::ranges::count(shape, -1);
  if (open > 1 || (open == 1 && std::ranges::count(shape, 0) > 0)) return std::nullopt;
  return shape;
}

Tensor raise_reshape(const CoreNode& n) {
  const Type& type = n.type();
  if (n.input(0)->type().shape == type.shape) return n.input(0);
  const ir::Node* inner = raised_as(n.input(0), "Reshape");
  const std::optional<Shape> shape = fixed_shape(type);
  const Tensor sizes = narrow(n.graph(), shape ? Operand(Array(*shape)) : n.input(1));
  return standard("Reshape", {inner ? inner->input(0) : n.input(0), sizes}, type);
}

Tensor raise_expand_dims(const CoreNode& n) {
  Tensor x = n.input(0);
  for (const int64_t axis : n.params<OnAxes>().axes) {
    Dims dims = x->type().dims();
    dims.insert(dims.begin() + axis, 1);
    x = standard("ExpandDims", {x, narrow(n.graph(), axis)}, {x.dtype(), dims});
  }
  return x;
}

Tensor raise_squeeze(const CoreNode& n) {
  const Axes& axes = n.params<OnAxes>().axes;
  if (axes.empty()) return n.input(0);
  return n.as("Squeeze", n.inputs(), {{"squeeze_dims", axes}});
}

Tensor raise_transpose(const CoreNode& n) {
  const Axes& order = n.params<OnAxes>().axes;
  if (std::ranges::is_sorted(order)) return n.input(0);
  return n.as("Transpose", {n.input(0), narrow(n.graph(), Array(order))});
}

Tensor raise_broadcast_to(const CoreNode& n) {
  Tensor x = n.input(0);
  const Type& type = n.type();
  const Tensor shape = n.input(1);
  if (x.rank() == 0) return standard("Fill", {narrow(shape), x}, type, {{"T", x.dtype()}});
  // The kernel tells at most five runs of axes apart, so a higher rank takes a step for every two axes that may grow.
  if (type.rank() > 5) {
    x = expand_dims(x, axis_range(0, type.rank() - x.rank()));
    Dims dims = x->type().dims();
    int grown = 0;
    for (int axis = 0; axis < type.rank(); ++axis) {
      if (dims[axis] == type.dim(axis)) continue;
      if (grown > 0 && grown % 2 == 0) {
        const Tensor partial = concatenate({slice(shape, {0}, {axis}, {0}), dims_between(x, axis, x.rank())});
        x = standard("BroadcastTo", {x, narrow(partial)}, {x.dtype(), dims});
      }
      dims[axis] = type.dim(axis);
      ++grown;
    }
  }
  return standard("BroadcastTo", {x, narrow(shape)}, type);
}

/// A dynamic size may turn out to be 1, so some axes are only chosen at run time.
Tensor raise_sum_to(const CoreNode& n) {
  const Tensor x = n.input(0);
  const Tensor shape = n.input(1);
  const Type& type = n.type();
  const int added = x.rank() - type.rank();
  Axes axes = axis_range(0, added);
  bool is_certain = true;
  for (int axis = 0; axis < type.rank(); ++axis) {
    if (type.dim(axis) == x->type().dim(added + axis)) continue;
    if (type.dim(axis) == 1) axes.push_back(added + axis);
    is_certain &= type.dim(axis).is_static();
  }
  if (is_certain) return reshape(sum(x, axes), shape);
  const Tensor chosen = squeeze(argwhere(pad(equal(shape, 1), {added}, {0}, PadMode::constant, true)), {1});
  const Type kept{x.dtype(), Dims(x.rank(), Dim::unknown())};
  return reshape(standard("Sum", {x, narrow(chosen)}, kept, {{"keep_dims", true}}), shape);
}

/// What StridedSlice and its gradient share: a subscript for every axis up to the last one that is sliced.
///
/// TensorFlow's shape inference and its TFLite converter cut bounds down to 32 bits. So open ends go into the masks,
/// and the other bounds are clamped.
struct Subscripts {
  explicit Subscripts(const CoreNode& n) {
    const auto& [axes, steps] = n.params<Slicing>();
    const auto count = std::ranges::max(axes) + 1;
    // Which of the node's bounds each subscript has. The masks hide those of an axis that is taken whole.
    Shape slots(count, 0);
    Shape strides(count, 1);
    for (size_t i = 0; i < axes.size(); ++i) {
      slots[axes[i]] = static_cast<int64_t>(i);
      strides[axes[i]] = steps[i];
    }
    const auto is_long = [&](int64_t axis) {
      const Dim& size = n.input(0)->type().dim(axis);
      return size.is_static() && size.size() >= INT32_MAX;
    };
    const bool fits = std::ranges::none_of(axis_range(0, n.input(0).rank()), is_long);
    index = fits ? DType::int32 : DType::int64;
    attrs = {{"Index", index}, {"T", n.type().dtype}};
    for (const int input : {1, 2}) {
      const Dims bounds = n.input(input)->facts().symbolic_elements().value_or(Dims(axes.size(), Dim::unknown()));
      int64_t mask = (int64_t{1} << count) - 1;
      bool is_in_range = true;
      for (size_t i = 0; i < axes.size(); ++i) {
        const bool is_huge = bounds[i].is_static() && (bounds[i].size() >= INT32_MAX || bounds[i].size() <= -INT32_MAX);
        const bool is_open = fits && is_huge && (bounds[i].size() > 0) == ((input == 2) == (steps[i] > 0));
        if (!is_open) mask &= ~(int64_t{1} << axes[i]);
        is_in_range &= !is_huge && (bounds[i].is_static() || bounds[i].is_nonnegative());
      }
      attrs[input == 1 ? "begin_mask" : "end_mask"] = mask;
      const Tensor given = slots == axis_range(0, count) ? n.input(input) : take(n.input(input), Array(slots));
      operands.push_back(cast(is_in_range || !fits ? given : clip(given, -INT32_MAX, INT32_MAX), index));
    }
    operands.push_back(cast(to_vector(n.graph(), strides), index));
  }

  Tensors operands;
  Attributes attrs;
  DType index;
};

Tensor raise_slice(const CoreNode& n) {
  if (n.params<Slicing>().axes.empty()) return n.input(0);
  auto [operands, attrs, index] = Subscripts(n);
  operands.insert(operands.begin(), n.input(0));
  return n.as("StridedSlice", operands, attrs);
}

Tensor raise_slice_add(const CoreNode& n) {
  const Tensor base = n.input(0);
  if (n.params<Slicing>().axes.empty()) return base + n.input(3);
  const auto [operands, attrs, index] = Subscripts(n);
  const ir::Node* fill = raised_as(base, "Fill");
  const Tensor shape = cast(fill ? fill->input(0) : shape_of(base), index);
  const Tensor spread =
      standard("StridedSliceGrad", {shape, operands[0], operands[1], operands[2], n.input(3)}, base->type(), attrs);
  return is_zeros(base) ? spread : base + spread;
}

Tensor raise_concatenate(const CoreNode& n) {
  Tensors inputs = n.inputs();
  if (inputs.size() == 1) return inputs[0];
  const int64_t count = std::ssize(inputs);
  inputs.push_back(narrow(n.graph(), n.params<OnAxis>().axis));
  return n.as("ConcatV2", inputs, {{"N", count}});
}

/// TensorFlow's padding cannot be negative, so a slice does the cropping.
Tensor raise_pad(const CoreNode& n) {
  const Tensor before = n.input(1);
  const Tensor after = n.input(2);
  const Tensor margins = stack({before, after}, 1);
  Tensor x = n.input(0);
  const bool crops = !is_zeros(minimum(margins, 0));
  if (!is_zeros(maximum(margins, 0))) {
    const Type type = crops ? Type{x.dtype(), Dims(x.rank(), Dim::unknown())} : n.type();
    const Tensor added = narrow(maximum(margins, 0));
    x = is_zeros(n.input(3)) ? standard("Pad", {x, added}, type) : standard("PadV2", {x, added, n.input(3)}, type);
  }
  return crops ? slice(x, maximum(-before, 0), where(after < 0, after, kPastEnd), axis_range(0, x.rank())) : x;
}

constexpr Raising kMovementRaisings[] = {
    {&shape_of_op, raise_shape_of},
    {&iota_op, raise_iota},
    {&reshape_op, raise_reshape},
    {&expand_dims_op, raise_expand_dims},
    {&squeeze_op, raise_squeeze},
    {&transpose_op, raise_transpose},
    {&broadcast_to_op, raise_broadcast_to},
    {&sum_to_op, raise_sum_to, kWide},
    {&slice_op, raise_slice},
    {&slice_add_op, raise_slice_add, kNumbers},
    {&concatenate_op, raise_concatenate},
    {&pad_op, raise_pad},
};

}  // namespace

Raisings movement_raisings() { return kMovementRaisings; }

}  // namespace regraft::tf
