// Gathering and scattering.
#include "formats/tf/raise/table.h"

namespace regraft::tf {
namespace {

using namespace ops;

/// TensorFlow does not count negative indices from the end.
Tensor wrapped(Tensor indices, Tensor size) {
  return is_zeros(minimum(indices, 0)) ? indices : where(indices < 0, indices + size, indices);
}

Tensor raise_take(const ir::Node& node) {
  ir::Graph& graph = node.graph();
  const Tensor x = node.input(0);
  const Tensor indices = node.input(1);
  const int axis = node.params.as<OnAxis>().axis;
  const Type& type = node.output()->type();
  if (axis == 0 && indices.rank() == 0 && indices->known()) {
    // Unlike a gather, this lets TensorFlow follow a size from one shape into another.
    const Tensor begin = expand_dims(indices, {0});
    return standard("StridedSlice", {x, begin, begin + 1, to_vector(graph, {1})}, type,
                    {{"Index", DType::int64}, {"shrink_axis_mask", int64_t{1}}});
  }
  return standard_node(graph, "GatherV2", {x, wrapped(indices, dim_of(x, axis)), narrow(graph, axis)},
                       {{"Tparams", x.dtype()}, {"Tindices", DType::int64}, {"Taxis", DType::int32}}, {type})[0];
}

/// The row-major offsets in `x` of the elements that the node's indices pick along its axis.
Tensor offsets_along(Tensor x, Tensor indices, int axis) {
  Tensor offsets;
  for (int k = 0; k < x.rank(); ++k) {
    const Tensor position = k == axis ? wrapped(indices, dim_of(x, k)) : iota_along(indices, k);
    offsets = offsets ? offsets * dim_of(x, k) + position : position;
  }
  return offsets;
}

Tensor raise_take_along_axis(const ir::Node& node) {
  const Tensor x = node.input(0);
  return take(reshape(x, {-1}), offsets_along(x, node.input(1), node.params.as<OnAxis>().axis));
}

Tensor raise_put_along_axis(const ir::Node& node) {
  const Tensor base = node.input(0);
  const auto [axis, combine] = node.params.as<Put>();
  return reshape(put(reshape(base, {-1}), offsets_along(base, node.input(1), axis), node.input(2), 0, combine),
                 shape_of(base));
}

/// `rows` is a vector.
Tensor reduce_rows(const char* op, Tensor updates, Tensor rows, Tensor count, const Type& result) {
  // TensorFlow's derivatives need the rows to have the dtype of their count.
  return standard(op, {updates, narrow(rows), narrow(count)}, result, {{"Tindices", DType::int32}});
}

Tensor raise_put(const ir::Node& node) {
  const Tensor base = node.input(0);
  const Tensor indices = node.input(1);
  const auto [axis, combine] = node.params.as<Put>();
  const Tensor rows = reshape(wrapped(indices, dim_of(base, axis)), {-1});
  const Tensor updates = moveaxis(merge_axes(node.input(2), axis, axis + indices.rank()), axis, 0);
  const Tensor moved = moveaxis(base, axis, 0);
  const auto reduced = [&, axis = axis](const char* op) {
    return moveaxis(reduce_rows(op, updates, rows, dim_of(base, axis), moved->type()), 0, axis);
  };
  if (combine == Combine::multiply) return base * reduced("UnsortedSegmentProd");
  if (combine == Combine::add && is_zeros(base)) return reduced("UnsortedSegmentSum");
  // A scatter refuses rows without elements.
  if (base->type().element_count() == 0) return base;
  constexpr const char* kOps[] = {"TensorScatterUpdate", "TensorScatterAdd", "", "TensorScatterMax",
                                  "TensorScatterMin"};
  const Tensors inputs{moved, expand_dims(rows, {1}), updates};
  return moveaxis(standard(kOps[static_cast<int>(combine)], inputs, moved->type(), {{"Tindices", DType::int64}}), 0,
                  axis);
}

Tensor raise_ravel_index(const ir::Node& node) {
  const Tensor sizes = node.input(1);
  std::vector<Operand> strides;
  for (int64_t axis = 0; axis < sizes->type().dim(0).size(); ++axis) {
    strides.emplace_back(prod(slice(sizes, {axis + 1}, {kPastEnd}, {0})));
  }
  return sum(wrapped(node.input(0), sizes) * to_vector(node.graph(), Sizes(strides)), {-1});
}

Tensor raise_argwhere(const ir::Node& node) {
  const Tensor mask = node.input(0);
  if (mask.rank() == 0) return full(node.graph(), {node.input(1), 0}, 0, DType::int64);
  return standard("Where", {mask}, node.output()->type());
}

constexpr Raising kIndexing[] = {
    {&take_op, raise_take},
    {&take_along_axis_op, raise_take_along_axis},
    {&put_op, raise_put, Kernels::numbers},
    {&put_along_axis_op, raise_put_along_axis},
    {&ravel_index_op, raise_ravel_index},
    {&argwhere_op, raise_argwhere},
};

}  // namespace

Raisings indexing_raisings() { return kIndexing; }

}  // namespace regraft::tf
