// Reading and assigning variables. A handle or a reference stands for the variable's contents; see tf/flow.
#include "formats/tf/lower/common.h"
#include "formats/tf/lower/updates.h"

namespace regraft::tf {
namespace {

using namespace ops;

Tensor without_value(const TfNode&) { fail("this variable has no value"); }
Tensor contents(const TfNode& n) { return identity(n.input(0)); }
Tensor is_initialized(const TfNode& n) { return to_tensor(n.graph(), true, DType::boolean); }
Tensors no_outputs(const TfNode&) { return {}; }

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
Tensors scatter_variable(const TfNode& n) {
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

constexpr Lowering kVariableOps[] = {
    {"Variable VariableV2 VarHandleOp", without_value},
    {"TemporaryVariable", temporary},
    {"DestroyTemporaryVariable ReadVariableOp RefIdentity", contents},
    {"IsVariableInitialized VarIsInitializedOp", is_initialized, kNoInputs},
    {"DisableCopyOnRead", no_outputs, kNoInputs, ""},
};

constexpr UpdateRows kVariableUpdates[] = {
    update<assign_whole>("Assign", "AssignVariableOp"),
    update<assign_add>("AssignAdd", "AssignAddVariableOp"),
    update<assign_sub>("AssignSub", "AssignSubVariableOp"),
    update<assign_slice>("StridedSliceAssign", "ResourceStridedSliceAssign"),
    update<scatter_variable<Combine::replace>>("ScatterUpdate", "ResourceScatterUpdate"),
    update<scatter_variable<Combine::add>>("ScatterAdd", "ResourceScatterAdd"),
    update<scatter_sub>("ScatterSub", "ResourceScatterSub"),
    update<scatter_variable<Combine::multiply>>("ScatterMul", "ResourceScatterMul"),
    update<scatter_div>("ScatterDiv", "ResourceScatterDiv"),
    update<scatter_variable<Combine::minimum>>("ScatterMin", "ResourceScatterMin"),
    update<scatter_variable<Combine::maximum>>("ScatterMax", "ResourceScatterMax"),
    update<scatter_nd_update>("ScatterNdUpdate", "ResourceScatterNdUpdate"),
    update<scatter_nd_add>("ScatterNdAdd", "ResourceScatterNdAdd"),
    update<scatter_nd_sub>("ScatterNdSub", "ResourceScatterNdSub"),
    update<scatter_nd_min>("ScatterNdMin", "ResourceScatterNdMin"),
    update<scatter_nd_max>("ScatterNdMax", "ResourceScatterNdMax"),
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

std::vector<Lowering> with_updates(Lowerings rows, std::span<const UpdateRows> updates) {
  std::vector<Lowering> joined(rows.begin(), rows.end());
  for (const UpdateRows& pair : updates) joined.insert(joined.end(), pair.begin(), pair.end());
  return joined;
}

Lowerings variable_lowerings() {
  static const std::vector<Lowering> rows = with_updates(kVariableOps, kVariableUpdates);
  return rows;
}

}  // namespace regraft::tf
