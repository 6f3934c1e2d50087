#include "core/core.h"
#include "onnx/lower/table.h"

namespace regraft::onnx {
namespace {

using namespace ops;

Tensor gemm(const OnnxNode& n) {
  const Tensor a = n.input(0);
  const Tensor b = n.input(1);
  if (b.rank() != 2 || (a.rank() != 2 && n.opset() < 29)) fail("expected two matrices, got {} and {}", a, b);
  n.ignore("broadcast");  // Before opset 7 it only allows what is always allowed since.
  const auto scaled = [](Tensor x, double factor) { return factor == 1 ? x : x * factor; };
  const Matmul how{n.attr("transA", 0) != 0 && a.rank() > 1, n.attr("transB", 0) != 0};
  Tensor product =
      a.rank() == 1 ? squeeze(matrix_product(expand_dims(a, {0}), b, how), {0}) : matrix_product(a, b, how);
  product = scaled(product, n.attr("alpha", 1.0f));
  const Tensor c = n.optional_input(2);
  const double beta = n.attr("beta", 1.0f);
  return as(c && beta != 0 ? product + scaled(c, beta) : product, a.dtype());
}

Tensor lower_einsum(const OnnxNode& n) {
  const Tensors operands = n.inputs_from(0);
  return einsum(n.attr<std::string>("equation"), {operands.begin(), operands.end()});
}

/// Gaussian elimination. With complete pivoting, a zero pivot has only zeros left around it, which keeps the gradient
/// of a singular matrix right.
Tensor det(const OnnxNode& n) {
  const Tensor x = widened(n.input(0));
  const Tensor size = require(dim_of(x, -1), equal(dim_of(x, -1), dim_of(x, -2)), "the matrices must be square");
  const Tensor one = full(n.graph(), {dims_between(x, 0, x.rank() - 2), 1, 1}, 1, x.dtype());
  const Tensors done = repeat(size, {x, one}, [&](Tensor k, const Tensors& state) -> Tensors {
    Tensor matrix = state[0];
    Tensor product = state[1];
    const Tensor remaining = (iota_along(x, -2) >= k) & (iota_along(x, -1) >= k);
    for (const int axis : {-2, -1}) {
      const Tensor largest = max(where(remaining, abs(matrix), -1), {axis == -2 ? -1 : -2}, keep_dims);
      const Tensor best = argmax(largest, axis, keep_dims);
      const Tensor index = iota_along(x, axis);
      matrix = take_along_axis(matrix, where(equal(index, k), best, where(equal(index, best), k, index)), axis);
      product = where(equal(best, k), product, -product);
    }
    const auto line = [&](Tensor of, int64_t axis) { return expand_dims(take(of, k, axis), {axis}); };
    const Tensor pivot = line(line(matrix, -2), -1);
    const Tensor factors = where(iota_along(x, -2) > k, line(matrix, -1) / where(equal(pivot, 0), 1, pivot), 0);
    return {matrix - factors * line(matrix, -2), product * pivot};
  });
  return as(squeeze(done[1], {-2, -1}), n.input(0).dtype());
}

constexpr Operands kAll = Operands::all();

constexpr Lowering kLinearAlgebra[] = {
    {"MatMul", 1, [](const OnnxNode& n) { return matmul(n.input(0), n.input(1)); }, kAll, kAll},
    {"Gemm", 1, gemm, kAll, kAll},
    {"Einsum", 12, lower_einsum, kAll, kAll},
    {"Det", 11, det},
};

}  // namespace

Lowerings linear_algebra_lowerings() { return kLinearAlgebra; }

}  // namespace regraft::onnx
