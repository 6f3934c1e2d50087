// Joining and splitting complex numbers, and the Fourier transform.
#include "formats/tf/raise/table.h"
#include "ops/fft.h"

namespace regraft::tf {
namespace {

using namespace ops;

Tensor with_output_dtype(const ir::Node& node, const char* op) {
  return standard(op, node.inputs(), node.output()->type(), {{"Tout", node.output().dtype()}});
}

Tensors raise_fft(const ir::Node& node) {
  const Tensor x = node.input(0);
  const Type type{complex_dtype(x.dtype()), node.output()->type().shape};
  const bool is_real = node.inputs().size() == 1;
  Attributes attrs{{"Tcomplex", type.dtype}};
  if (is_real) attrs.emplace("Treal", x.dtype());
  const Tensors inputs = is_real ? Tensors{x, narrow(dims_of(x, {-1}))} : Tensors{complex(x, node.input(1))};
  const Tensor z = standard_node(node.graph(), is_real ? "RFFT" : "FFT", inputs, attrs, {type})[0];
  return {real(z), imag(z)};
}

constexpr Raising kComplexRaisings[] = {
    {&complex_op, +[](const ir::Node& node) { return with_output_dtype(node, "Complex"); }},
    {&real_op, +[](const ir::Node& node) { return with_output_dtype(node, "Real"); }},
    {&imag_op, +[](const ir::Node& node) { return with_output_dtype(node, "Imag"); }},
    {&fft_op, raise_fft},
};

}  // namespace

Raisings complex_raisings() { return kComplexRaisings; }

}  // namespace regraft::tf
