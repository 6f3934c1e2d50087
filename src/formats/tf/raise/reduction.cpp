// Reductions, scans, rankings and matrix products.
#include "formats/formulas.h"
#include "formats/rankings.h"
#include "formats/tf/raise/table.h"

namespace regraft::tf {
namespace {

using namespace ops;

Tensor reduce(const CoreNode& n, const char* op, const char* of_booleans = nullptr) {
  const Tensor x = n.input(0);
  const auto& [axes, keep] = n.params<Reduce>();
  if (axes.empty()) return x;
  Attributes attrs{{"keep_dims", keep}};
  if (x.dtype() != DType::boolean) attrs.emplace("T", x.dtype());
  return standard_node(n.graph(), x.dtype() == DType::boolean ? of_booleans : op, {x, narrow(n.graph(), Array(axes))},
                       attrs, {n.type()})[0];
}

Tensor raise_arg_extreme(const CoreNode& n) {
  return by_first_extreme(n, [&](Tensor x, int axis, bool largest) {
    return standard(largest ? "ArgMax" : "ArgMin", {x, narrow(n.graph(), axis)}, n.type());
  });
}

Tensor raise_arg_top(const CoreNode& n) { return by_top_k(n, "TopKV2", {{"T", n.dtype()}}); }

Tensor raise_cumsum(const CoreNode& n) {
  const auto [axis, reverse] = n.params<Running>();
  return n.as("Cumsum", {n.input(0), narrow(n.graph(), axis)}, {{"reverse", reverse}});
}

Tensor raise_matmul(const CoreNode& n) {
  const Tensor a = n.input(0);
  const Tensor b = n.input(1);
  const Matmul& how = n.params<Matmul>();
  const Type& type = n.type();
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

constexpr Raising kReductionRaisings[] = {
    {&sum_op, [](const CoreNode& n) { return reduce(n, "Sum"); }, kWide},
    {&prod_op, [](const CoreNode& n) { return reduce(n, "Prod"); }, kWide},
    {&mean_op, [](const CoreNode& n) { return reduce(n, "Mean"); }, kWide},
    {&max_op, [](const CoreNode& n) { return reduce(n, "Max", "Any"); }},
    {&min_op, [](const CoreNode& n) { return reduce(n, "Min", "All"); }},
    {&arg_extreme_op, raise_arg_extreme, kNumbers},
    {&arg_top_op, raise_arg_top, kNumbers},
    {&cumsum_op, raise_cumsum, kWide},
    {&recurrence_op, raise_recurrence, kWide},
    {&matmul_op, raise_matmul, kWide},
};

}  // namespace

Raisings reduction_raisings() { return kReductionRaisings; }

}  // namespace regraft::tf
