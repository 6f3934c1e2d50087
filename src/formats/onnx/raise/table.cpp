#include "formats/onnx/raise/table.h"

#include <algorithm>

#include "array/narrow_dtypes.h"
#include "ops/elementwise.h"
#include "passes/simplify.h"

namespace regraft::onnx {
namespace {

using Family = Raisings (*)();

constexpr Family kFirst[] = {convolution_raisings, layer_raisings,      pooling_raisings,
                             recurrent_raisings,   resampling_raisings, slicing_raisings};
constexpr Family kOthers[] = {effect_raisings, elementwise_raisings, fft_raisings,       indexing_raisings,
                              list_raisings,   math_raisings,        reduction_raisings, shape_raisings};

const Raising* find_in(std::span<const Family> families, const OpDef& op) {
  for (const Family family : families) {
    const Raisings rows = family();
    if (const auto row = std::ranges::find(rows, &op, &Raising::op); row != rows.end()) return &*row;
  }
  return nullptr;
}

const Raising* find_raising(const OpDef& op, Round round) {
  const Raising* row = find_in(kFirst, op);
  return row || round == Round::first ? row : find_in(kOthers, op);
}

/// The first operand that the op computes on, as a condition is not.
int first_operand(const CoreNode& n) { return n.node().is(ops::where_op) ? 1 : 0; }

/// One that holds every value of `dtype`, or its bits if there is none.
DType wider(DType dtype) {
  if (is_float(dtype) || (is_storage(dtype) && !is_storage_integer(dtype))) return DType::float32;
  return size_of(dtype) < 4 ? DType::int32 : DType::int64;
}

Tensors in_wider_dtype(const CoreNode& n, const Raising& row, DType dtype) {
  const DType wide = wider(dtype);
  const bool loses_sign = dtype == DType::uint64 && !row.dtypes.ignores_sign();
  if (!row.dtypes.contains(wide) || loses_sign || n.input(0)->type().is_list()) {
    unsupported("{} of {} cannot be written for onnxruntime; cast to another dtype first", row.op->name, dtype);
  }
  Tensors inputs = n.inputs();
  for (int i = first_operand(n); i < n.count(); ++i) {
    if (inputs[i].dtype() == dtype) inputs[i] = ops::cast(inputs[i], wide);
  }
  Tensors outputs = emit_many(n.graph(), *row.op, inputs, n.node().params);
  for (size_t i = 0; i < outputs.size(); ++i) outputs[i] = ops::to_tensor(n.graph(), outputs[i], n.type(i).dtype);
  return outputs;
}

Tensors fuse(const CoreNode& n) {
  for (const Raising& row : fusions()) {
    if (row.op != n.node().def || !row.dtypes.contains(n.type().dtype)) continue;
    if (Tensors fused = row.raise(n); !fused.empty()) return fused;
  }
  return {};
}

}  // namespace

Tensors RaiseFunction::operator()(const CoreNode& node) const {
  if (many_) return many_(node);
  const Tensor result = one_ ? one_(node) : node.as(op_, node.inputs());
  return result ? Tensors{result} : Tensors{};
}

bool has_raising(const OpDef& op) { return find_raising(op, Round::all) != nullptr; }

Tensors raise_node(const CoreNode& node, Round round) {
  const Raising* row = find_raising(*node.node().def, round);
  if (!row) return round == Round::first ? fuse(node) : decompose(node.node());
  if (node.count() > 0) {
    const DType dtype = node.input(first_operand(node)).dtype();
    if (!row->dtypes.contains(dtype)) return in_wider_dtype(node, *row, dtype);
  }
  Tensors raised = row->raise(node);
  return raised.empty() ? decompose(node.node()) : raised;
}

}  // namespace regraft::onnx
