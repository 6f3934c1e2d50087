#include "ops/solving.h"
#include "formats/tf/lower/common.h"
#include "formats/tf/lower/derivatives.h"

namespace regraft::tf {
namespace {

using namespace ops;

Tensor coefficients(const TfNode& n, Tensor a) { return n.attr("adjoint", false) ? swapaxes(conj(a), -1, -2) : a; }

Tensor is_on_diagonal(Tensor a) { return equal(iota_along(a, -1), iota_along(a, -2)); }

Tensors log_determinant(const TfNode& n) {
  const Tensor pivots = signed_pivots(n.input(0));
  return {prod(sign(pivots), {-1}), sum(log(abs(pivots)), {-1})};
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
  expect_float(given->type());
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
    {"LogMatrixDeterminant", log_determinant, kAllInputs, "sign log_abs_determinant"},
    {"MatrixInverse", inverse},
    {"MatrixSolve", matrix_solve},
    {"MatrixTriangularSolve", triangular_solve},
    {"Cholesky", unary<cholesky>},
};

}  // namespace

Lowerings solving_lowerings() { return kSolving; }

}  // namespace regraft::tf
