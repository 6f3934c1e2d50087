#include "formats/onnx/lower/common.h"
#include "ops/solving.h"

namespace regraft::onnx {
namespace {

using namespace ops;

Tensor lower_einsum(const OnnxNode& n) {
  const Tensors operands = n.inputs_from(0);
  return einsum(n.attr<std::string>("equation"), {operands.begin(), operands.end()});
}

Tensor det(const OnnxNode& n) { return as(determinant(widened(n.input(0))), n.input(0).dtype()); }

constexpr Lowering kLinearAlgebra[] = {
    {"MatMul", 1, [](const OnnxNode& n) { return matmul(n.input(0), n.input(1)); }, kAllInputs, kAllInputs},
    {"Gemm", 1, gemm, kAllInputs, kAllInputs},
    {"Einsum", 12, lower_einsum, kAllInputs, kAllInputs},
    {"Det", 11, det},
};

}  // namespace

Lowerings linear_algebra_lowerings() { return kLinearAlgebra; }

}  // namespace regraft::onnx
