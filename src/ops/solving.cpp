#include "ops/solving.h"

#include "ops/control_flow.h"
#include "ops/indexing.h"
#include "ops/shape.h"
#include "ops/slicing.h"

namespace regraft::ops {
namespace {

struct Elimination {
  /// Their product is the determinant: one that came with one swap is negated.
  Tensor pivots;
  Tensor solution;
};

/// Exchanges row or column `k` with the one that `other` has for each matrix.
Tensor swapped(Tensor a, int axis, Tensor k, Tensor other) {
  const Tensor place = iota(dim_of(a, axis));
  const Tensor order = where(equal(place, k), other, where(equal(place, other), k, place));
  return gather_elements(a, broadcast_to(expand_dims(order, {axis == -1 ? -2 : -1}), shape_of(a)), axis);
}

/// Gauss-Jordan elimination of `a x = b`. Without `b`, columns are swapped as well as rows: a zero pivot then has only
/// zeros left around it, which keeps the gradient of a singular matrix's determinant right.
Elimination eliminate(Tensor a, Tensor b = {}) {
  const Tensor size = dim_of(square_matrices(a), -1);
  const Tensor pivots = full(graph_of(a), dims_between(a, 0, a.rank() - 1), 1, a.dtype());
  if (a->type().dim(-1) == 0) return {pivots, b};
  const Tensors done =
      repeat(size, {b ? concatenate({a, b}, -1) : a, pivots}, [&](Tensor k, const Tensors& state) -> Tensors {
        const Tensor row = iota(size);
        Tensor system = state[0];
        Tensor best_column = k;
        if (!b) {
          const Tensor is_left = (row >= k) & expand_dims(row >= k, {1});
          best_column = argmax(max(where(is_left, abs(system), -1), {-2}), -1, keep_dims);
          system = swapped(system, -1, k, best_column);
        }
        const Tensor best_row = argmax(where(row >= k, abs(take(system, k, -1)), -1), -1, keep_dims);
        system = swapped(system, -2, k, best_row);
        const Tensor column = take(system, k, -1);
        const Tensor pivot = expand_dims(take(column, k, -1), {-1});
        const Tensor leading = expand_dims(take(system, k, -2) / where(equal(pivot, 0), 1, pivot), {-2});
        return {where(expand_dims(equal(row, k), {1}), leading, system - expand_dims(column, {-1}) * leading),
                where(equal(row, k), where(equal(best_row, k) ^ equal(best_column, k), -pivot, pivot), state[1])};
      });
  return {done[1], b ? reshape(slice(done[0], {size}, {kPastEnd}, {-1}), shape_of(b)) : b};
}

}  // namespace

Tensor square_matrices(Tensor a) {
  return require(a, equal(dim_of(a, -1), dim_of(a, -2)), "the matrices are not square");
}

Tensor signed_pivots(Tensor a) { return eliminate(a).pivots; }

Tensor determinant(Tensor a) { return prod(signed_pivots(a), {-1}); }

Tensor solve(Tensor a, Tensor b) {
  const auto [pivots, solution] = eliminate(a, b);
  return require(solution, all(not_equal(pivots, 0)), "a matrix is not invertible");
}

}  // namespace regraft::ops
