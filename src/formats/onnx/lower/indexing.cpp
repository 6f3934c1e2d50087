// Ops that read or write at computed positions.
#include "formats/onnx/lower/table.h"
#include "nn/all.h"

namespace regraft::onnx {
namespace {

using namespace ops;

/// `write(base, updates, combine)` puts the updates in their places.
Tensor scatter(const OnnxNode& n, const std::function<Tensor(Tensor, Tensor, Combine)>& write) {
  const Tensor base = n.input(0);
  const Tensor updates = n.input(2);
  const auto combine = n.choice<std::optional<Combine>>("reduction", {{"none", Combine::replace},
                                                                      {"add", Combine::add},
                                                                      {"mul", Combine::multiply},
                                                                      {"max", Combine::maximum},
                                                                      {"min", Combine::minimum},
                                                                      {"mean", std::nullopt}});
  if (combine) return write(base, updates, *combine);
  const DType wide = promote(base.dtype(), is_float(base.dtype()) ? DType::float32 : DType::int64);
  const Tensor totals = write(as(base, wide), as(updates, wide), Combine::add);
  const Tensor counts = write(ones_like(totals), ones_like(as(updates, wide)), Combine::add);
  return as(is_float(wide) ? totals / counts : floor_divide(totals, counts), base.dtype());
}

Tensor scatter_elements(const OnnxNode& n) {
  return scatter(n, [&](Tensor base, Tensor updates, Combine combine) {
    return put_along_axis(base, n.input(1), updates, n.attr("axis", 0), combine);
  });
}

Tensor lower_scatter_nd(const OnnxNode& n) {
  return scatter(
      n, [&](Tensor base, Tensor updates, Combine combine) { return scatter_nd(base, n.input(1), updates, combine); });
}

/// Writes a run of rows into a key-value cache, at a position for each sample.
Tensor tensor_scatter(const OnnxNode& n) {
  const Tensor cache = n.input(0);
  const Tensor update = n.input(1);
  const int64_t axis = n.attr("axis", -2);
  Tensor positions = iota_along(update, axis);
  if (const Tensor starts = n.optional_input(2)) positions = positions + align_with_axis(starts, 0, update.rank());
  if (n.choice<bool>("mode", {{"linear", false}, {"circular", true}})) positions = positions % dim_of(cache, axis);
  return put_along_axis(cache, broadcast_to(positions, shape_of(update)), update, axis, Combine::replace);
}

Tensor lower_one_hot(const OnnxNode& n) {
  const Tensor depth = as(to_scalar(n.input(1)), DType::int64);
  const Tensor indices = as(n.input(0), DType::int64);
  const Tensor hot =
      moveaxis(one_hot(where(indices < 0, indices + depth, indices), depth, DType::boolean), -1, n.attr("axis", -1));
  return where(hot, take(n.input(2), 1), take(n.input(2), 0));
}

Tensor lower_compress(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const Tensor kept = squeeze(argwhere(n.input(1)), {1});
  return n.has("axis") ? take(x, kept, n.attr<int64_t>("axis")) : take(flatten(x), kept);
}

Tensor trilu(const OnnxNode& n) {
  const Operand diagonal = n.optional_input(1) ? Operand(to_scalar(n.input(1))) : 0;
  return n.flag("upper", true) ? triu(n.input(0), diagonal) : tril(n.input(0), diagonal);
}

Tensor reverse_steps(const OnnxNode& n) {
  const int64_t batch_axis = n.attr("batch_axis", 1);
  check_shapes(batch_axis == 0 ? "b~,b" : "_b~,b", {n.input(0), n.input(1)});
  return reverse_sequence(n.input(0), n.input(1), batch_axis, n.attr("time_axis", 0));
}

constexpr Lowering kIndexingOps[] = {
    {"Gather", 1, [](const OnnxNode& n) { return take(n.input(0), n.input(1), n.attr("axis", 0)); }, {0}},
    {"GatherElements",
     11,
     [](const OnnxNode& n) { return gather_elements(n.input(0), n.input(1), n.attr("axis", 0)); },
     {0}},
    {"GatherND", 11, [](const OnnxNode& n) { return gather_nd(n.input(0), n.input(1), n.attr("batch_dims", 0)); }, {0}},
    {"Scatter", 9, scatter_elements, {0, 2}},
    {"ScatterElements", 11, scatter_elements, {0, 2}},
    {"ScatterND", 11, lower_scatter_nd, {0, 2}},
    {"TensorScatter", 24, tensor_scatter, {0, 1}, kNoInputs, "b~w,b~w,b"},
    {"OneHot", 9, lower_one_hot, {2}},
    {"Compress", 9, lower_compress, {0}},
    {"NonZero", 9, [](const OnnxNode& n) { return reverse_axes(argwhere(n.input(0))); }, kNoInputs},
    {"Trilu", 14, trilu, {0}},
    {"ReverseSequence", 10, reverse_steps, {0}},
};

}  // namespace

Lowerings indexing_lowerings() { return kIndexingOps; }

}  // namespace regraft::onnx
