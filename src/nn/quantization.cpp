#include "nn/quantization.h"

#include "array/narrow_dtypes.h"
#include "ops/all.h"
#include "ops/arrays.h"
#include "ops/operands.h"
#include "ops/surrogate.h"

namespace regraft::ops {
namespace {

/// float32 adds up this many products of two 8-bit differences exactly, and has the fastest kernels.
constexpr int64_t kExactTerms = 256;

bool is_single(Tensor x) { return x->type().element_count() == 1; }

Tensor centred_levels(Tensor x, Tensor zero_point) {
  if (size_of(x.dtype()) != 1 || !is_integer(x.dtype()))
    unsupported("only 8-bit integers are supported, not {}", x.dtype());
  x = cast_with_surrogate(x, DType::float32);
  return zero_point ? x - zero_point : x;
}

Tensor by_row(Tensor parameter) {
  return parameter && parameter.rank() == 1 && !is_single(parameter) ? expand_dims(parameter, {1}) : parameter;
}

Tensor cast_straight_through(Tensor x, DType dtype) { return differentiate_as(cast(x, dtype), x); }

}  // namespace

Tensor Granularity::spread(Tensor parameter, Tensor x) const {
  if (!parameter) return {};
  if (is_single(parameter)) return to_scalar(parameter);
  return block > 0 ? repeat_each(parameter, block, axis, dim_of(x, axis)) : align_with_axis(parameter, axis, x.rank());
}

Tensor quantize(Tensor scaled, Tensor zero_point, DType dtype, bool saturate) {
  const bool is_whole = is_integer(dtype) || is_storage_integer(dtype);
  Tensor levels = is_whole ? differentiate_as(round(scaled), scaled) : scaled;
  if (zero_point) levels = levels + as(zero_point, levels.dtype());
  if (is_whole || saturate) levels = clip(levels, limits_of(dtype).lowest, limits_of(dtype).highest);
  return cast_straight_through(levels, dtype);
}

Quantized quantize_dynamically(Tensor x) {
  const Tensor low = minimum(min(x), 0);
  const Tensor span = maximum(max(x), 0) - low;
  const Tensor scale = where(equal(span, 0), 1, span / 255);
  const Tensor zero_point = stop_gradient(quantize(-low / scale, {}, DType::uint8));
  return {quantize(x / scale, zero_point, DType::uint8), scale, zero_point};
}

Tensor dequantize(const Quantized& x, const Granularity& granularity, DType dtype) {
  Tensor levels = cast_with_surrogate(x.levels, dtype);
  if (x.zero_point) levels = levels - as(granularity.spread(x.zero_point, levels), dtype);
  return levels * as(granularity.spread(x.scale, levels), dtype);
}

Tensor fake_quantize(Tensor x, Tensor low, Tensor high, int first, int last) {
  // The range is nudged so that zero is one of the levels.
  const Tensor step = (high - low) / (last - first);
  const Tensor zero_level = floor(clip(first - low / step, first, last) + 0.5);
  const Tensor bottom = (first - zero_level) * step;
  const Tensor top = (last - zero_level) * step;
  const Tensor level = floor((clip(x, bottom, top) - bottom) * ((last - first) / (high - low)) + 0.5);
  // A range that has not been measured yet gives zeros, and passes the whole gradient on.
  const Tensor rounded = where(equal(low, 0) & equal(high, 0), 0, level * step + bottom);
  return straight_through(rounded, where(x < bottom, low, where(x > top, high, x)));
}

Tensor integer_matmul(const Quantized& a, const Quantized& b) {
  const Tensor left = centred_levels(a.levels, by_row(a.zero_point));
  const Tensor right = centred_levels(b.levels, b.zero_point);
  const int64_t inner = right.rank() > 1 ? -2 : -1;
  const Dim depth = merge_dims(left->type().dim(-1), right->type().dim(inner), "the inner sizes");
  if (!depth.is_static()) return cast_straight_through(matmul(cast(left, DType::float64), right), DType::int32);
  Tensor total;
  for (int64_t first = 0; !total || first < depth.size(); first += kExactTerms) {
    const auto part = [&](Tensor x, int64_t axis) { return slice(x, {first}, {first + kExactTerms}, {axis}); };
    const Tensor product = cast(matmul(part(left, -1), part(right, inner)), DType::int32);
    total = total ? total + product : product;
  }
  return differentiate_as(total, matmul(left, right));
}

Tensor integer_conv(const Quantized& x, const Quantized& weights, const Convolution& how) {
  const Tensor image = centred_levels(x.levels, x.zero_point ? to_scalar(x.zero_point) : Tensor());
  const Tensor kernel = centred_levels(weights.levels, Granularity{0}.spread(weights.zero_point, weights.levels));
  const Array terms = count_over(kernel, axis_range(1, kernel.rank()))->known();
  const DType exact = terms && terms.to_integers()[0] <= kExactTerms ? DType::float32 : DType::float64;
  return cast_straight_through(convolve(as(image, exact), as(kernel, exact), how), DType::int32);
}

Tensor product_scale(const Quantized& a, const Quantized& b) { return by_row(a.scale) * b.scale; }

Tensor quantized_matmul(const Quantized& a, const Quantized& b) {
  return as(cast_with_surrogate(integer_matmul(a, b), DType::float32) * product_scale(a, b), b.scale.dtype());
}

Tensor unpack_bytes(Tensor bytes, int64_t bits) {
  if (bits != 2 && bits != 4 && bits != 8) unsupported("weights of {} bits are not supported", bits);
  const Tensor shifts = cast(iota(to_indices(graph_of(bytes), 8 / bits)) * bits, DType::uint8);
  const Tensor fields = right_shift(expand_dims(bytes, {-1}), shifts) & ((1 << bits) - 1);
  return merge_axes(fields, bytes.rank() - 1, bytes.rank() + 1);
}

}  // namespace regraft::ops
