// Determinants, inverses and linear systems, as loops over the columns that are differentiated like any other.
#include "tf/lower/common.h"
#include "tf/lower/derivatives.h"

namespace regraft::tf {
namespace {

using namespace ops;

Tensor square_matrices(Tensor a) {
  return require(a, equal(dim_of(a, -1), dim_of(a, -2)), "the matrices are not square");
}

Tensor coefficients(const TfNode& n, Tensor a) { return n.attr("adjoint", false) ? swapaxes(a, -1, -2) : a; }

Tensor is_on_diagonal(Tensor a) { return equal(iota_along(a, -1), iota_along(a, -2)); }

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

Tensor determinant(Tensor a) { return prod(eliminate(a).pivots, {-1}); }

Tensors log_determinant(const TfNode& n) {
  const Tensor pivots = eliminate(n.input(0)).pivots;
  return {prod(sign(pivots), {-1}), sum(log(abs(pivots)), {-1})};
}

Tensor solve(Tensor a, Tensor b) {
  const auto [pivots, solution] = eliminate(a, b);
  return require(solution, all(not_equal(pivots, 0)), "a matrix is not invertible");
}

Tensor matrix_solve(const TfNode& n) { return solve(coefficients(n, n.input(0)), n.input(1)); }

Tensor inverse(const TfNode& n) {
  const Tensor a = coefficients(n, n.input(0));
  return solve(a, broadcast_to(cast(is_on_diagonal(a), a.dtype()), shape_of(a)));
}

/// Reads only one triangle, and broadcasts the batch axes.
Tensor triangular_solve(const TfNode& n) {
  const Tensor a = coefficients(n, n.attr("lower", true) ? tril(n.input(0)) : triu(n.input(0)));
  const Tensor b = n.input(1);
  const Tensor shape = shape_of(matrix_product(a, b, {}));
  return solve(broadcast_to(a, {slice(shape, {0}, {-1}, {0}), dim_of(a, -1)}), broadcast_to(b, shape));
}

/// Reads only the lower triangle, but has the symmetric gradient of a function of symmetric matrices.
Tensor cholesky(Tensor given) {
  const Tensor mirrored = swapaxes(square_matrices(given), -1, -2);
  const Tensor a = differentiate_as(tril(given) + triu(mirrored, 1), 0.5 * (given + mirrored));
  const Tensor size = dim_of(a, -1);
  return repeat(size, {a, zeros_like(a)}, [&](Tensor k, const Tensors& state) -> Tensors {
    const Tensor rest = where(iota(size) >= k, take(state[0], k, -1), 0);
    const Tensor column = expand_dims(rest / expand_dims(sqrt(take(rest, k, -1)), {-1}), {-1});
    return {state[0] - column * swapaxes(column, -1, -2), where(equal(iota(size), k), column, state[1])};
  })[1];
}

constexpr Lowering kSolving[] = {
    {"MatrixDeterminant", unary<determinant>},
    {"LogMatrixDeterminant", log_determinant, Operands::all(), "sign log_abs_determinant"},
    {"MatrixInverse", inverse},
    {"MatrixSolve", matrix_solve},
    {"MatrixTriangularSolve", triangular_solve},
    {"Cholesky", unary<cholesky>},
};

}  // namespace

Lowerings solving_lowerings() { return kSolving; }

}  // namespace regraft::tf
