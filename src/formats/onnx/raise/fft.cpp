#include "ops/fft.h"

#include <bit>
#include <numbers>

#include "formats/onnx/raise/table.h"
#include "ops/all.h"

namespace regraft::onnx {
namespace {

using namespace ops;

/// In quadratic time, for opsets without DFT.
Tensors fft_as_product(const CoreNode& n, Tensor length, Tensor bins) {
  const Tensor steps = cast(fmod(expand_dims(iota(length), {1}) * iota(bins), length), n.dtype());
  const Tensor phase = steps * (-2 * std::numbers::pi) / length;
  const Tensor z =
      matmul(n.count() == 1 ? n.input(0) : complex(n.input(0), n.input(1)), complex(cos(phase), sin(phase)));
  return {real(z), imag(z)};
}

Tensors raise_fft(const CoreNode& n) {
  const Tensor x = n.input(0);
  const bool is_real = n.count() == 1;
  const Tensor length = dim_of(x, -1);
  const Tensor bins = is_real ? truncate_divide(length, 2) + 1 : length;
  if (n.opset() < 17) return fft_as_product(n, length, bins);
  // For other lengths, onnxruntime's error in float32 grows with the length, to a hundredth at 48,000.
  const bool is_power_of_two = length->known() && std::has_single_bit<uint64_t>(length->known().to_integers()[0]);
  const DType dtype = is_power_of_two ? n.dtype() : DType::float64;
  // With three axes, every opset transforms the middle one by default.
  const Tensor rows = merge_axes(stack({n.inputs().begin(), n.inputs().end()}, -1), 0, x.rank() - 1);
  const Type type{dtype, Dims{rows->type().dim(0), n.type().dim(-1), 2}};
  const Tensor pairs = cast(standard("DFT", {cast(rows, dtype)}, type, {{"onesided", is_real}}), n.dtype());
  const auto part = [&](int i) { return reshape(take(pairs, i, -1), shape_with(x, x.rank() - 1, bins)); };
  return {part(0), part(1)};
}

constexpr Raising kFftRaisings[] = {{&fft_op, raise_fft, Dtypes{DType::float32, DType::float64}}};

}  // namespace

Raisings fft_raisings() { return kFftRaisings; }

}  // namespace regraft::onnx
