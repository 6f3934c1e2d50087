// Cutting, joining and reversing.
#include "formats/tf/lower/common.h"
#include "formats/tf/lower/derivatives.h"
#include "nn/indexing.h"
#include "ops/cases.h"

namespace regraft::tf {
namespace {

using namespace ops;

/// Applies the subscripts in inputs 1 to 3 to `x`.
Tensor strided_slice_of(const TfNode& n, Tensor x) {
  const SliceMasks masks{n.attr("begin_mask", 0), n.attr("end_mask", 0), n.attr("ellipsis_mask", 0),
                         n.attr("new_axis_mask", 0), n.attr("shrink_axis_mask", 0)};
  return strided_slice(x, n.input(1), n.input(2), n.input(3), masks);
}

Tensor strided_slice_grad(const TfNode& n) {
  return pull_back_linear(n.input(0), n.input(4), [&](Tensor x) { return strided_slice_of(n, x); });
}

Tensor strided_slice_update(const TfNode& n) {
  const Tensor x = n.input(0);
  const Tensor offsets = strided_slice_of(n, reshape(iota(prod(shape_of(x))), shape_of(x)));
  const Tensor updates = broadcast_to(n.input(4), shape_of(offsets));
  return reshape(put(flatten(x), offsets, updates, 0, Combine::replace), shape_of(x));
}

Tensor join(const Tensors& parts, Tensor axis) {
  // Graphs from before TensorFlow 1.0 join scalars as if they were vectors.
  std::vector<Operand> operands = to_operands(parts);
  for (Operand& part : operands) part = extend_to_rank(part.tensor(), 1);
  return concatenate(operands, axis_of(axis, operands[0].tensor().rank()));
}

Tensor concat(const TfNode& n) { return join(n.inputs_from(1), n.input(0)); }
Tensor concat_v2(const TfNode& n) { return join(n.inputs_from(0, 1), n.input(-1)); }
Tensor parallel_concat(const TfNode& n) { return concatenate(to_operands(n.inputs())); }
Tensor pack(const TfNode& n) { return stack(to_operands(n.inputs()), n.attr("axis", 0)); }

/// Where each of several shapes starts once they are joined.
Tensors concat_offset(const TfNode& n) {
  const Tensor rank = dim_of(n.input(1), 0);
  const Tensor on_axis = equal(iota(rank), scalar_index(n.input(0)) % rank);
  Tensors offsets{zeros_like(n.input(1))};
  for (const Tensor shape : n.inputs_from(1, 1)) offsets.push_back(offsets.back() + where(on_axis, shape, 0));
  return offsets;
}

Tensors unpack(const TfNode& n) {
  const auto count = n.attr<int64_t>("num");
  const int64_t axis = n.attr("axis", 0);
  const Tensor x = n.input(0);
  require(x, equal(dim_of(x, axis), count), text("axis {} of {} does not have the size {}", axis, x->type(), count));
  Tensors parts;
  for (int64_t i = 0; i < count; ++i) parts.push_back(take(x, i, axis));
  return parts;
}

Tensors split_evenly(const TfNode& n) {
  return split(n.input(1), n.attr<int64_t>("num_split"), axis_of(n.input(0), n.input(1).rank()));
}

Tensors split_v(const TfNode& n) {
  const int64_t axis = axis_of(n.input(2), n.input(0).rank());
  const Tensor lengths = to_vector(n.graph(), n.input(1));
  merge_dims(lengths->type().dim(0), n.attr<int64_t>("num_split"), "the numbers of lengths and of parts");
  return split_with_rest(n.input(0), lengths, axis);
}

Tensor reverse_v2(Tensor x, Tensor axes) { return flip(x, axes_of(axes, x.rank())); }

Tensor reverse(Tensor x, Tensor flags) {
  merge_dims(flags->type().element_count(), x.rank(), "the numbers of flags and of axes");
  return reverse_v2(x, argwhere(flags));
}

Tensor reverse_steps(const TfNode& n) {
  return reverse_sequence(n.input(0), checked_indices(n.input(1)), n.attr("batch_dim", 0), n.attr<int64_t>("seq_dim"));
}

Tensor roll_axes(const TfNode& n) {
  const Axes axes = axes_of(n.input(2), n.input(0).rank());
  const Tensor shifts = reshape(n.input(1), {axes.size()});
  Tensor x = n.input(0);
  for (size_t i = 0; i < axes.size(); ++i) x = roll(x, take(shifts, i), axes[i]);
  return x;
}

constexpr Lowering kSlicing[] = {
    {"Slice", [](const TfNode& n) { return slice_block(n.input(0), n.input(1), n.input(2)); }},
    {"StridedSlice", [](const TfNode& n) { return strided_slice_of(n, n.input(0)); }},
    {"StridedSliceGrad", strided_slice_grad},
    {"TensorStridedSliceUpdate", strided_slice_update},
    {"Concat", concat},
    {"ConcatV2", concat_v2},
    {"ParallelConcat", parallel_concat},
    {"ConcatOffset", concat_offset, kNoInputs, "offset*N"},
    {"Pack", pack},
    {"Unpack", unpack, kAllInputs, "output*num"},
    {"Split", split_evenly, kAllInputs, "output*num_split"},
    {"SplitV", split_v, kAllInputs, "output*num_split"},
    {"Reverse", binary<reverse>},
    {"ReverseV2", binary<reverse_v2>},
    {"ReverseSequence", reverse_steps},
    {"Roll", roll_axes},
};

}  // namespace

Lowerings slicing_lowerings() { return kSlicing; }

}  // namespace regraft::tf
