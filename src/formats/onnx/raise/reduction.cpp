#include "ops/reduction.h"

#include "formats/onnx/raise/table.h"
#include "ops/shape.h"

namespace regraft::onnx {
namespace {

using namespace ops;

Tensor reduce(const CoreNode& n, std::string_view op, int axes_are_an_input_since = 18) {
  const auto& [axes, keep] = n.params<Reduce>();
  return axes.empty() ? n.input(0) : with_axes(n, op, axes, axes_are_an_input_since, {{"keepdims", keep}});
}

/// Of no booleans at all, `any` is false and `all` is true, which the extremes of integers would not give.
template <bool Largest>
Tensor reduce_to_extreme(const CoreNode& n) {
  if (n.dtype() != DType::boolean) return reduce(n, Largest ? "ReduceMax" : "ReduceMin");
  const auto& [axes, keep] = n.params<Reduce>();
  const Tensor found = sum(Largest ? n.input(0) : ~n.input(0), axes, keep) > 0;
  return Largest ? found : ~found;
}

Tensor raise_mean(const CoreNode& n) {
  const Tensor x = n.input(0);
  const auto& [axes, keep] = n.params<Reduce>();
  if (x.rank() != 4 || axes != Axes{2, 3} || n.dtype() == DType::float64) return reduce(n, "ReduceMean");
  const Tensor pooled = standard("GlobalAveragePool", {x}, {n.dtype(), Dims{x->type().dim(0), x->type().dim(1), 1, 1}});
  return keep ? pooled : squeeze(pooled, axes);
}

Tensor raise_arg_extreme(const CoreNode& n) {
  const auto [axis, largest, last] = n.params<Ranking>();
  const Tensor x = n.input(0);
  if (last && n.opset() < 12) return dim_of(x, axis) - 1 - arg_extreme(flip(x, {axis}), axis, largest, false, false);
  Attributes attrs{{"axis", int64_t{axis}}, {"keepdims", false}};
  if (last) attrs["select_last_index"] = true;
  return n.as(largest ? "ArgMax" : "ArgMin", {x}, attrs);
}

Tensor raise_arg_top(const CoreNode& n) {
  const auto [axis, largest, last] = n.params<Ranking>();
  Tensors inputs{n.input(0), reshape(n.input(1), {1})};
  Attributes attrs{{"axis", int64_t{axis}}};
  if (n.opset() >= 11) {
    attrs["largest"] = largest;
  } else {
    if (n.dtype() == DType::int64) n.need(11, "sorting 64-bit integers");
    if (n.dtype() == DType::int32) inputs[0] = cast(inputs[0], DType::float64);
    if (!largest) inputs[0] = -inputs[0];
  }
  if (!inputs[1]->known()) n.need(10, "taking a computed number of elements");
  if (n.opset() < 10 && inputs[1]->known()) {
    attrs["k"] = inputs[1]->known().to_integers()[0];
    inputs.pop_back();
  }
  return standard_many(n.graph(), "TopK", inputs, {{inputs[0].dtype(), n.type().shape}, n.type()}, attrs)[1];
}

Tensor raise_cumsum(const CoreNode& n) {
  const auto [axis, reverse] = n.params<Running>();
  n.need(11, "a running sum");
  return n.as("CumSum", {n.input(0), to_indices(n.graph(), axis)}, {{"reverse", reverse}});
}

constexpr Dtypes kNumbersOrBooleans = kNumbers | Dtypes{DType::boolean};

constexpr Raising kReductionRaisings[] = {
    {&sum_op, [](const CoreNode& n) { return reduce(n, "ReduceSum", 13); }, kSignless},
    {&prod_op, [](const CoreNode& n) { return reduce(n, "ReduceProd"); }, kSignless},
    {&max_op, reduce_to_extreme<true>, kNumbersOrBooleans},
    {&min_op, reduce_to_extreme<false>, kNumbersOrBooleans},
    {&mean_op, raise_mean},
    {&arg_extreme_op, raise_arg_extreme, kNumbers},
    {&arg_top_op, raise_arg_top, kNumbers},
    {&cumsum_op, raise_cumsum, Dtypes::signless() | Dtypes{DType::float32, DType::float64}},
};

}  // namespace

Raisings reduction_raisings() { return kReductionRaisings; }

}  // namespace regraft::onnx
