// Reading and assigning variables. A handle or a reference stands for the variable's contents; see tf/flow.
#include "formats/tf/lower/common.h"
#include "formats/tf/lower/updates.h"
#include "nn/all.h"

namespace regraft::tf {
namespace {

using namespace ops;

Tensor without_value(const TfNode&) { fail("this variable has no value"); }
Tensor contents(const TfNode& n) { return identity(n.input(0)); }
Tensor is_initialized(const TfNode& n) { return to_tensor(n.graph(), true, DType::boolean); }
Tensors nothing(const TfNode&) { return {}; }

/// Its first use is always an Assign, which gives it its shape.
Tensor temporary(const TfNode& n) { return to_tensor(n.graph(), 0, n.dtype("dtype")); }

Tensors assign_whole(const TfNode& n) { return {n.input(1)}; }
Tensors assign_add(const TfNode& n) { return {n.input(0) + n.input(1)}; }
Tensors assign_sub(const TfNode& n) { return {n.input(0) - n.input(1)}; }

/// (variable, indices, updates), where the updates may be a scalar.
Tensor scatter_rows(const TfNode& n, Tensor base, Tensor updates, Combine combine) {
  const Tensor indices = checked_indices(n.input(1));
  const Sizes shape{shape_of(indices), dims_between(base, 1, base.rank())};
  return put(base, indices, broadcast_to(updates, shape), 0, combine);
}

template <Combine How>
Tensors scatter(const TfNode& n) {
  return {scatter_rows(n, n.input(0), n.input(2), How)};
}

Tensors scatter_sub(const TfNode& n) { return {scatter_rows(n, n.input(0), -n.input(2), Combine::add)}; }

Tensors scatter_div(const TfNode& n) {
  const Tensors operands{n.input(0), scatter_rows(n, ones_like(n.input(0)), n.input(2), Combine::multiply)};
  return find_lowering("Div")->lower(TfNode(n.source(), operands, n.lowerer()));
}

/// These have the inputs and attributes of an op that leaves its first input as it is.
Tensors like(const TfNode& n, std::string_view op) { return find_lowering(op)->lower(n); }
Tensors scatter_nd_update(const TfNode& n) { return like(n, "TensorScatterUpdate"); }
Tensors scatter_nd_add(const TfNode& n) { return like(n, "TensorScatterAdd"); }
Tensors scatter_nd_sub(const TfNode& n) { return like(n, "TensorScatterSub"); }
Tensors scatter_nd_min(const TfNode& n) { return like(n, "TensorScatterMin"); }
Tensors scatter_nd_max(const TfNode& n) { return like(n, "TensorScatterMax"); }
Tensors assign_slice(const TfNode& n) { return like(n, "TensorStridedSliceUpdate"); }

constexpr Lowering kVariables[] = {
    {"Variable", without_value},
    {"VariableV2", without_value},
    {"VarHandleOp", without_value},
    {"TemporaryVariable", temporary},
    {"DestroyTemporaryVariable", contents},
    {"ReadVariableOp", contents},
    {"RefIdentity", contents},
    {"IsVariableInitialized", is_initialized, Operands::none()},
    {"VarIsInitializedOp", is_initialized, Operands::none()},
    {"DisableCopyOnRead", nothing, Operands::none(), ""},
    on_reference<assign_whole>("Assign"),
    on_reference<assign_add>("AssignAdd"),
    on_reference<assign_sub>("AssignSub"),
    on_resource<assign_whole>("AssignVariableOp"),
    on_resource<assign_add>("AssignAddVariableOp"),
    on_resource<assign_sub>("AssignSubVariableOp"),
    on_reference<assign_slice>("StridedSliceAssign"),
    on_resource<assign_slice>("ResourceStridedSliceAssign"),
    on_reference<scatter<Combine::replace>>("ScatterUpdate"),
    on_reference<scatter<Combine::add>>("ScatterAdd"),
    on_reference<scatter_sub>("ScatterSub"),
    on_reference<scatter<Combine::multiply>>("ScatterMul"),
    on_reference<scatter_div>("ScatterDiv"),
    on_reference<scatter<Combine::minimum>>("ScatterMin"),
    on_reference<scatter<Combine::maximum>>("ScatterMax"),
    on_resource<scatter<Combine::replace>>("ResourceScatterUpdate"),
    on_resource<scatter<Combine::add>>("ResourceScatterAdd"),
    on_resource<scatter_sub>("ResourceScatterSub"),
    on_resource<scatter<Combine::multiply>>("ResourceScatterMul"),
    on_resource<scatter_div>("ResourceScatterDiv"),
    on_resource<scatter<Combine::minimum>>("ResourceScatterMin"),
    on_resource<scatter<Combine::maximum>>("ResourceScatterMax"),
    on_reference<scatter_nd_update>("ScatterNdUpdate"),
    on_reference<scatter_nd_add>("ScatterNdAdd"),
    on_reference<scatter_nd_sub>("ScatterNdSub"),
    on_reference<scatter_nd_min>("ScatterNdMin"),
    on_reference<scatter_nd_max>("ScatterNdMax"),
    on_resource<scatter_nd_update>("ResourceScatterNdUpdate"),
    on_resource<scatter_nd_add>("ResourceScatterNdAdd"),
    on_resource<scatter_nd_sub>("ResourceScatterNdSub"),
    on_resource<scatter_nd_min>("ResourceScatterNdMin"),
    on_resource<scatter_nd_max>("ResourceScatterNdMax"),
};

Tensor overwrite(const Tensors& inputs) {
  return on_each_part(inputs, [](const Tensors& parts) { return emit(overwrite_op, parts); });
}

}  // namespace

constinit const OpDef overwrite_op{
    .name = "overwrite",
    .infer = [](const InferArgs& op) -> Types { return {op.input(1)}; },
    .vjp = [](const VjpArgs& op) -> Tensors { return {op.grad()}; },
    .decompose = [](const OpArgs& op) -> Tensors { return {identity(op.input(1))}; },
    .expand = [](const ir::Node&, const Tensors& inputs, Lowerer&) -> Tensors { return {overwrite(inputs)}; },
    .differentiable = {0},
};

Tensors as_contents(const TfNode& n, Tensors values) {
  for (size_t i = 0; i < values.size(); ++i) {
    const Tensor old = n.input(static_cast<int>(i));
    expect_same_dtype(old->type(), values[i]->type());
    if (is_inexact(old.dtype()) && !old->known()) values[i] = overwrite({old, values[i]});
  }
  return values;
}

Lowerings variable_lowerings() { return kVariables; }

}  // namespace regraft::tf
