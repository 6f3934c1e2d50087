#include "formats/onnx/lower/table.h"
#include "nn/all.h"
#include "ops/solving.h"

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

Tensor det(const OnnxNode& n) { return as(determinant(widened(n.input(0))), n.input(0).dtype()); }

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
