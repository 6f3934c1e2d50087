// TensorArrays and stacks, which are changed in place. A handle stands for the list that it holds, and a flow, which
// only orders the accesses, is zero.
#include "formats/tf/flow/passes.h"
#include "formats/tf/lower/common.h"
#include "formats/tf/lower/lists.h"

namespace regraft::tf {
namespace {

using namespace ops;

Tensor flow(const TfNode& n) { return to_tensor(n.graph(), 0, DType::float32); }
bool is_gradient(const TfNode& n) { return n.attr(kOnGradientArray, false); }

Tensors new_array(const TfNode& n) {
  const Tensor size = is_gradient(n) ? to_indices(n.graph(), 0) : n.input(0);
  return {new_list(size, n.dtype("dtype"), n.attr("element_shape", PartialShape())), flow(n)};
}

/// Whatever used the handle that this gives has been led to the gradient array itself.
Tensors gradient_array(const TfNode& n) { return {n.input(0), flow(n)}; }

Tensor for_reading(const TfNode& n, Tensor end) { return is_gradient(n) ? grow_to(n.input(0), end) : n.input(0); }

Tensor for_writing(const TfNode& n, Tensor end) {
  return n.attr("dynamic_size", false) ? grow_to(n.input(0), end) : for_reading(n, end);
}

Tensor array_size(const TfNode& n) { return cast(list_size(n.input(0)), DType::int32); }
Tensor read_element(const TfNode& n) { return list_get(for_reading(n, n.input(1) + 1), checked_indices(n.input(1))); }

Tensors write_element(const TfNode& n) {
  return {flow(n), list_set(for_writing(n, n.input(1) + 1), checked_indices(n.input(1)), n.input(2), is_gradient(n))};
}

Tensor gather_array(const TfNode& n) {
  const Positions positions(n, 1);
  const Tensor list = expect_elements(for_reading(n, positions.end()), n.attr("element_shape", PartialShape()));
  return list_stack(positions.pick(list));
}

Tensors scatter_array(const TfNode& n) {
  const Positions positions(n, 1);
  return {flow(n), positions.fill(for_writing(n, positions.end()), list_unstack(n.input(2)), is_gradient(n))};
}

Tensors concat_array(const TfNode& n) { return concatenate_with_lengths(n.input(0)); }

Tensors split_into_array(const TfNode& n) {
  const Tensor parts = list_split(n.input(1), n.input(2), 0);
  const Tensor count = list_size(parts);
  return {flow(n), list_splice(for_writing(n, count), 0, parts, 0, count, is_gradient(n))};
}

Tensors close_handle(const TfNode&) { return {}; }

// A gradient loop pops the shapes that the forward loop pushed, and needs them to be known where the sizes are. So a
// shape is stored as an empty tensor that has it, which puts it in the type of the list.
//
// The handles of arrays are pushed too, but only to find their gradient arrays, which tf/flow has done by now.

Tensor new_stack(const TfNode& n) {
  const auto dtype = n.attr<DType>("elem_type");
  return list_new(to_indices(n.graph(), 0), is_numeric(dtype) ? dtype : DType::boolean);
}

Tensors push(const TfNode& n) {
  const Tensor value = n.input(1);
  if (!is_numeric(n.attr<DType>("T")) && n.attr<DType>("T") != DType::boolean) return {value, n.input(0)};
  return {value, list_push(n.input(0), n.has(kRankOfSizes) ? full(n.graph(), {0, value}, 0, value.dtype()) : value)};
}

Tensors pop(const TfNode& n) {
  const auto dtype = n.attr<DType>("elem_type");
  if (!is_numeric(dtype) && dtype != DType::boolean) return {to_tensor(n.graph(), 0, DType::boolean), n.input(0)};
  Tensor value = list_get(n.input(0), -1);
  if (n.has(kRankOfSizes)) {
    value = cast(n.attr<int64_t>(kRankOfSizes) == 0 ? dim_of(value, 1) : dims_between(value, 1, value.rank()), dtype);
  }
  return {value, list_grow(n.input(0), -1)};
}

constexpr Lowering kArrays[] = {
    {"TensorArrayV2", new_array, kNoInputs},
    {"TensorArrayV3", new_array, kNoInputs, "handle flow"},
    {"TensorArrayGradV2", gradient_array},
    {"TensorArrayGradV3", gradient_array, kAllInputs, "grad_handle flow_out"},
    {"TensorArraySizeV2 TensorArraySizeV3", array_size, kNoInputs},
    {"TensorArrayReadV2 TensorArrayReadV3", read_element},
    {"TensorArrayWriteV2 TensorArrayWriteV3", write_element, kAllInputs, {}, {}, 1},
    {"TensorArrayGatherV2 TensorArrayGatherV3", gather_array},
    {"TensorArrayScatterV2 TensorArrayScatterV3", scatter_array, kAllInputs, {}, {}, 1},
    {"TensorArrayConcatV2 TensorArrayConcatV3", concat_array, kAllInputs, "value lengths"},
    {"TensorArraySplitV2 TensorArraySplitV3", split_into_array, kAllInputs, {}, {}, 1},
    {"TensorArrayCloseV2 TensorArrayCloseV3 StackClose StackCloseV2", close_handle, kNoInputs, ""},
    {"Stack StackV2", new_stack},
    {"StackPush StackPushV2", push, kAllInputs, {}, {}, 1},
    {"StackPop StackPopV2", pop, kAllInputs, {}, {}, 1},
};

}  // namespace

Lowerings array_lowerings() { return kArrays; }

}  // namespace regraft::tf
