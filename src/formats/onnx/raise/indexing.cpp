#include "ops/indexing.h"

#include "formats/onnx/raise/table.h"
#include "ops/control_flow.h"
#include "ops/reduction.h"
#include "ops/shape.h"

namespace regraft::onnx {
namespace {

using namespace ops;

/// Indices may be negative from opset 11 on.
Tensor indices_of(const CoreNode& n, int axis) {
  return n.opset() >= 11 ? n.input(1) : from_start(n.input(1), dim_of(n.input(0), axis));
}

Tensor raise_take(const CoreNode& n) {
  const int axis = n.params<OnAxis>().axis;
  return n.as("Gather", {n.input(0), indices_of(n, axis)}, {{"axis", int64_t{axis}}});
}

Tensor raise_take_along_axis(const CoreNode& n) {
  if (n.opset() < 11) return take_by_offsets(n);
  return n.as("GatherElements", n.inputs(), {{"axis", int64_t{n.params<OnAxis>().axis}}});
}

/// Not ScatterND, whose threads race in onnxruntime when indices repeat.
Tensor raise_put(const CoreNode& n) {
  const auto [axis, combine] = n.params<Put>();
  const Tensor base = n.input(0);
  const Tensor updates = merge_axes(n.input(2), axis, axis + n.input(1).rank());
  const Tensor indices = align_with_axis(reshape(n.input(1), {-1}), axis, base.rank());
  if (combine == Combine::add && n.opset() < 16 && n.input(1)->type().element_count() == 1) {
    return put(base, n.input(1), take(base, n.input(1), axis) + n.input(2), axis, Combine::replace);
  }
  return put_along_axis(base, broadcast_to(indices, shape_of(updates)), updates, axis, combine);
}

struct Reducer {
  std::string_view name;
  int since;
  Tensor (*combine)(const Operand&, const Operand&);
};

/// In the order of Combine.
constexpr Reducer kReducers[] = {
    {"none", 9, nullptr}, {"add", 16, add}, {"mul", 16, multiply}, {"max", 18, maximum}, {"min", 18, minimum}};

/// Where a scatter can only replace: each round applies one of the updates that wait for a place, and sends all others
/// to a spare one.
Tensor combine_in_rounds(const CoreNode& n, const Reducer& reducer) {
  const int axis = n.params<Put>().axis;
  const Tensor updates = n.input(2);
  const Tensor spare = dim_of(n.input(0), axis);
  const auto add_places = [&](Tensor x, int count) { return pad(x, Shape(x.rank()), on_axis(x, axis, count)); };
  const auto write = [&](Tensor x, Tensor places, Tensor values) {
    return put_along_axis(x, places, values, axis, Combine::replace);
  };
  const Tensor first = add_places(n.input(0), 1);
  const Tensor serial = broadcast_to(iota_along(updates, axis), shape_of(updates));
  const Tensor blank = zeros(shape_of(first), serial);

  const auto round = [&](Tensor, const Tensors& state) -> Iteration {
    const Tensor waiting = state[1];
    const Tensor is_next = equal(gather_elements(write(blank, waiting, serial), waiting, axis), serial);
    const Tensor places = where(is_next, waiting, spare);
    const Tensor left = where(is_next, spare, waiting);
    const Tensor combined = reducer.combine(gather_elements(state[0], places, axis), updates);
    return {any(left < spare), {write(state[0], places, combined), left}};
  };
  const Tensor has_work = prod(shape_of(updates)) > 0;
  return add_places(loop(has_work, {first, from_start(n.input(1), spare)}, round).variables[0], -1);
}

Tensor raise_put_along_axis(const CoreNode& n) {
  const auto [axis, combine] = n.params<Put>();
  const Reducer& reducer = kReducers[static_cast<int>(combine)];
  if (n.opset() < reducer.since) return combine_in_rounds(n, reducer);
  Attributes attrs{{"axis", int64_t{axis}}};
  if (combine != Combine::replace) attrs["reduction"] = std::string(reducer.name);
  return n.as(n.opset() >= 11 ? "ScatterElements" : "Scatter", {n.input(0), indices_of(n, axis), n.input(2)}, attrs);
}

Tensor raise_argwhere(const CoreNode& n) {
  const Tensor mask = n.input(0);
  if (mask.rank() == 0) return zeros({n.input(1), 0}, n.input(1));
  return transpose(standard("NonZero", {mask}, {DType::int64, Dims{mask.rank(), n.type().dim(0)}}), {1, 0});
}

/// onnxruntime cannot combine float16 or booleans.
constexpr Dtypes kScattered = Dtypes::signless() | Dtypes{DType::float32, DType::float64, DType::uint64};

constexpr Raising kIndexingRaisings[] = {
    {&take_op, raise_take, kPlain},
    {&take_along_axis_op, raise_take_along_axis, kPlain},
    {&put_op, raise_put, kScattered},
    {&put_along_axis_op, raise_put_along_axis, kScattered},
    {&ravel_index_op, raise_ravel_index, kPlain},
    {&argwhere_op, raise_argwhere, kPlain},
};

}  // namespace

Raisings indexing_raisings() { return kIndexingRaisings; }

}  // namespace regraft::onnx
