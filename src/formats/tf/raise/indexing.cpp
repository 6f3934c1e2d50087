// Gathering and scattering.
#include "formats/tf/raise/table.h"

namespace regraft::tf {
namespace {

using namespace ops;

Tensor raise_take(const CoreNode& n) {
  ir::Graph& graph = n.graph();
  const Tensor x = n.input(0);
  const Tensor indices = n.input(1);
  const int axis = n.params<OnAxis>().axis;
  const Type& type = n.type();
  if (axis == 0 && indices.rank() == 0 && indices->known()) {
    // Unlike a gather, this lets TensorFlow follow a size from one shape into another.
    const Tensor begin = expand_dims(indices, {0});
    return standard("StridedSlice", {x, begin, begin + 1, to_vector(graph, {1})}, type,
                    {{"Index", DType::int64}, {"shrink_axis_mask", int64_t{1}}});
  }
  return standard_node(graph, "GatherV2", {x, from_start(indices, dim_of(x, axis)), narrow(graph, axis)},
                       {{"Tparams", x.dtype()}, {"Tindices", DType::int64}, {"Taxis", DType::int32}}, {type})[0];
}

Tensor raise_put_along_axis(const CoreNode& n) {
  const Tensor base = n.input(0);
  const auto [axis, combine] = n.params<Put>();
  return reshape(put(reshape(base, {-1}), offsets_along(base, n.input(1), axis), n.input(2), 0, combine),
                 shape_of(base));
}

/// `rows` is a vector.
Tensor reduce_rows(const char* op, Tensor updates, Tensor rows, Tensor count, const Type& result) {
  // TensorFlow's derivatives need the rows to have the dtype of their count.
  return standard(op, {updates, narrow(rows), narrow(count)}, result, {{"Tindices", DType::int32}});
}

Tensor raise_put(const CoreNode& n) {
  const Tensor base = n.input(0);
  const Tensor indices = n.input(1);
  const auto [axis, combine] = n.params<Put>();
  const Tensor rows = reshape(from_start(indices, dim_of(base, axis)), {-1});
  const Tensor updates = moveaxis(merge_axes(n.input(2), axis, axis + indices.rank()), axis, 0);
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

Tensor raise_argwhere(const CoreNode& n) {
  const Tensor mask = n.input(0);
  if (mask.rank() == 0) return full(n.graph(), {n.input(1), 0}, 0, DType::int64);
  return n.as("Where", {mask});
}

constexpr Raising kIndexingRaisings[] = {
    {&take_op, raise_take},
    {&take_along_axis_op, take_by_offsets},
    {&put_op, raise_put, kNumbers},
    {&put_along_axis_op, raise_put_along_axis},
    {&ravel_index_op, raise_ravel_index},
    {&argwhere_op, raise_argwhere},
};

}  // namespace

Raisings indexing_raisings() { return kIndexingRaisings; }

}  // namespace regraft::tf
