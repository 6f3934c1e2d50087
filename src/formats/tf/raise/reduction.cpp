// Reductions, scans, rankings and matrix products.
#include "formats/tf/raise/table.h"

namespace regraft::tf {
namespace {

using namespace ops;

Tensor reduce(const ir::Node& node, const char* op, const char* of_booleans = nullptr) {
  const Tensor x = node.input(0);
  const auto& [axes, keep] = node.params.as<Reduce>();
  if (axes.empty()) return x;
  Attributes attrs{{"keep_dims", keep}};
  if (x.dtype() != DType::boolean) attrs.emplace("T", x.dtype());
  return standard_node(node.graph(), x.dtype() == DType::boolean ? of_booleans : op,
                       {x, narrow(node.graph(), Array(axes))}, attrs, {node.output()->type()})[0];
}

Tensor raise_arg_extreme(const ir::Node& node) {
  const auto [axis, largest, last] = node.params.as<Ranking>();
  const Tensor x = last ? flip(node.input(0), {axis}) : node.input(0);
  const Tensor first = standard(largest ? "ArgMax" : "ArgMin", {x, narrow(node.graph(), axis)}, node.output()->type());
  return last ? dim_of(node.input(0), axis) - 1 - first : first;
}

Tensor raise_arg_top(const ir::Node& node) {
  const Ranking& ranking = node.params.as<Ranking>();
  Tensor x = moveaxis(node.input(0), ranking.axis, -1);
  if (!ranking.largest) x = is_float(x.dtype()) ? -x : ~x;
  Dims dims = x->type().dims();
  dims.back() = node.output()->type().dim(ranking.axis);
  const Tensors top = standard_node(node.graph(), "TopKV2", {x, narrow(reshape(node.input(1), Shape{}))},
                                    {{"T", x.dtype()}}, {{x.dtype(), dims}, {DType::int32, dims}});
  return moveaxis(cast(top[1], DType::int64), -1, ranking.axis);
}

Tensor raise_cumsum(const ir::Node& node) {
  const auto [axis, reverse] = node.params.as<Running>();
  return standard("Cumsum", {node.input(0), narrow(node.graph(), axis)}, node.output()->type(), {{"reverse", reverse}});
}

/// Each step joins every stretch of the recurrence to the one before it, which doubles their length.
Tensor raise_recurrence(const ir::Node& node) {
  const Running& running = node.params.as<Running>();
  const Tensor size = dim_of(node.input(0), running.axis);
  const Tensor position = iota(size);
  const auto step = [&](Tensor iteration, const Tensors& state) -> Tensors {
    const Tensor distance = left_shift(1, iteration);
    const Tensor source = running.reverse ? position + distance : position - distance;
    const Tensor has_source = (source >= 0) & (source < size);
    const auto earlier = [&](Tensor x) { return take(x, where(has_source, source, 0), running.axis); };
    const Tensor joins = align_with_axis(has_source, running.axis, state[0].rank());
    return {where(joins, state[0] * earlier(state[0]), state[0]),
            where(joins, state[0] * earlier(state[1]) + state[1], state[1])};
  };
  const Tensor steps = sum(left_shift(1, iota(to_indices(node.graph(), 62))) < size);
  if (!steps->known()) return repeat(steps, node.inputs(), step)[1];
  Tensors state = node.inputs();
  for (int64_t iteration = 0; iteration < steps->known().to_integers()[0]; ++iteration)
    state = step(to_indices(node.graph(), iteration), state);
  return state[1];
}

Tensor raise_matmul(const ir::Node& node) {
  const Tensor a = node.input(0);
  const Tensor b = node.input(1);
  const Matmul& how = node.params.as<Matmul>();
  const Type& type = node.output()->type();
  if (type.rank() == 2) {
    return standard("MatMul", {a, b}, type, {{"transpose_a", how.transpose_a}, {"transpose_b", how.transpose_b}});
  }
  // One long product is faster than many short ones.
  if (b.rank() == 2 && !how.transpose_a) {
    const Tensor rows = matrix_product(flatten_2d(a, -1), b, how);
    return reshape(rows, {dims_between(a, 0, a.rank() - 1), dim_of(b, how.transpose_b ? 0 : 1)});
  }
  return standard("BatchMatMulV2", {a, b}, type, {{"adj_x", how.transpose_a}, {"adj_y", how.transpose_b}});
}

constexpr Raising kReductions[] = {
    {&sum_op, +[](const ir::Node& node) { return reduce(node, "Sum"); }, Kernels::wide},
    {&prod_op, +[](const ir::Node& node) { return reduce(node, "Prod"); }, Kernels::wide},
    {&mean_op, +[](const ir::Node& node) { return reduce(node, "Mean"); }, Kernels::wide},
    {&max_op, +[](const ir::Node& node) { return reduce(node, "Max", "Any"); }},
    {&min_op, +[](const ir::Node& node) { return reduce(node, "Min", "All"); }},
    {&arg_extreme_op, raise_arg_extreme, Kernels::numbers},
    {&arg_top_op, raise_arg_top, Kernels::numbers},
    {&cumsum_op, raise_cumsum, Kernels::wide},
    {&recurrence_op, raise_recurrence, Kernels::wide},
    {&matmul_op, raise_matmul, Kernels::wide},
};

}  // namespace

Raisings reduction_raisings() { return kReductions; }

}  // namespace regraft::tf
