// Joining and splitting complex numbers, and the Fourier transform.
#include "formats/tf/raise/table.h"
#include "ops/fft.h"

namespace regraft::tf {
namespace {

using namespace ops;

Tensor with_output_dtype(const CoreNode& n, const char* op) {
  return standard(op, n.inputs(), n.type(), {{"Tout", n.type().dtype}});
}

Tensors raise_fft(const CoreNode& n) {
  const Tensor x = n.input(0);
  const Type type{complex_dtype(x.dtype()), n.type().shape};
  const bool is_real = n.count() == 1;
  Attributes attrs{{"Tcomplex", type.dtype}};
  if (is_real) attrs.emplace("Treal", x.dtype());
  const Tensors inputs = is_real ? Tensors{x, narrow(dims_of(x, {-1}))} : Tensors{complex(x, n.input(1))};
  const Tensor z = standard_node(n.graph(), is_real ? "RFFT" : "FFT", inputs, attrs, {type})[0];
  return {real(z), imag(z)};
}

constexpr Raising kComplexRaisings[] = {
    {&complex_op, [](const CoreNode& n) { return with_output_dtype(n, "Complex"); }},
    {&real_op, [](const CoreNode& n) { return with_output_dtype(n, "Real"); }},
    {&imag_op, [](const CoreNode& n) { return with_output_dtype(n, "Imag"); }},
    {&fft_op, raise_fft},
};

}  // namespace

Raisings complex_raisings() { return kComplexRaisings; }

}  // namespace regraft::tf
