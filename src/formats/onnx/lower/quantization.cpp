// Quantised models compute the same integers as on any other runtime, but are no faster for it.
#include "formats/onnx/lower/quantization.h"

#include "array/narrow_dtypes.h"
#include "autodiff/surrogate.h"
#include "formats/onnx/lower/table.h"
#include "formats/onnx/lower/window.h"
#include "nn/all.h"

namespace regraft::onnx {
namespace {

using namespace ops;

bool is_single(Tensor x) { return x->type().element_count() == 1; }

/// A scale or a zero point for the whole tensor, or one for each index along `axis`.
Tensor along(Tensor parameter, int64_t axis, Tensor x) {
  return is_single(parameter) ? to_scalar(parameter) : align_with_axis(parameter, axis, x.rank());
}

/// The scale or the zero point of a QuantizeLinear or a DequantizeLinear, to broadcast against its input.
Tensor spread(const OnnxNode& n, Tensor parameter) {
  const Tensor x = n.input(0);
  const int64_t axis = n.attr("axis", 1);
  const int64_t block = n.attr("block_size", 0);
  if (block < 0) fail("the attribute 'block_size' cannot be {}", block);
  if (block == 0 || is_single(parameter)) return along(parameter, axis, x);
  return take(parameter, truncate_divide(iota(dim_of(x, axis)), block), axis);
}

/// Rounds, shifts and saturates a float, but leaves it one. The gradient passes wherever it does not saturate.
Tensor to_levels(Tensor scaled, const Operand& zero_point, DType dtype) {
  const auto [lowest, highest] = limits_of(dtype);
  return clip(differentiate_as(round(scaled), scaled) + zero_point, lowest, highest);
}

Tensor requantize(Tensor scaled, Tensor zero_point, DType fallback) {
  if (!zero_point) return cast(to_levels(scaled, 0, fallback), fallback);
  return cast(to_levels(scaled, zero_point, zero_point.dtype()), zero_point.dtype());
}

Tensor quantize_linear(const OnnxNode& n) {
  const Tensor zero_point = n.optional_input(2);
  const DType dtype = n.dtype("output_dtype", zero_point ? zero_point.dtype() : DType::uint8);
  const DType precision = n.dtype("precision", to_float(n.input(1)).dtype());
  const bool saturate = n.flag("saturate", true);
  const Tensor scaled = widened(as(n.input(0), precision) / as(spread(n, n.input(1)), precision));
  const Operand shift = zero_point ? Operand(as(spread(n, zero_point), scaled.dtype())) : 0;

  Tensor levels;
  if (is_integer(dtype) || is_storage_integer(dtype)) {
    levels = to_levels(scaled, shift, dtype);
  } else {
    levels = zero_point ? scaled + shift : scaled;
    if (saturate) levels = clip(levels, limits_of(dtype).lowest, limits_of(dtype).highest);
  }
  return differentiate_as(cast(levels, dtype), levels);
}

Tensor dequantize_linear(const OnnxNode& n) {
  const Tensor scale = spread(n, n.input(1));
  const DType dtype = n.dtype("output_dtype", to_float(scale).dtype());
  const DType wide = promote(dtype, DType::float32);
  Tensor levels = cast_with_surrogate(n.input(0), wide);
  if (n.optional_input(2)) levels = levels - as(spread(n, n.input(2)), wide);
  return as(levels * as(scale, wide), dtype);
}

Quantized quantize_dynamically(Tensor x) {
  const Tensor low = minimum(min(x), 0);
  const Tensor span = maximum(max(x), 0) - low;
  const Tensor scale = where(equal(span, 0), 1, span / 255);
  const Tensor zero_point = requantize(-low / scale, {}, DType::uint8);
  const Tensor levels = to_levels(x / scale, zero_point, DType::uint8);
  return {differentiate_as(cast(levels, DType::uint8), levels), scale, zero_point};
}

Tensors dynamic_quantize_linear(const OnnxNode& n) {
  const auto [levels, scale, zero_point] = quantize_dynamically(n.input(0));
  return {levels, scale, zero_point};
}

/// float32 adds up this many products of two 8-bit differences exactly, and has the fastest kernels.
constexpr int64_t kExactTerms = 256;

Tensor centred(Tensor x, Tensor zero_point) {
  if (size_of(x.dtype()) != 1 || !is_integer(x.dtype()))
    unsupported("only 8-bit integers are supported, not {}", x.dtype());
  x = cast_with_surrogate(x, DType::float32);
  return zero_point ? x - zero_point : x;
}

Tensor to_int32(Tensor sums) { return differentiate_as(cast(sums, DType::int32), sums); }

/// The left operand of a product has a scale or a zero point for each row.
Tensor by_row(Tensor parameter) {
  return parameter && parameter.rank() == 1 && !is_single(parameter) ? expand_dims(parameter, {1}) : parameter;
}

Tensor integer_product(Tensor a, Tensor a_zero_point, Tensor b, Tensor b_zero_point) {
  a = centred(a, by_row(a_zero_point));
  b = centred(b, b_zero_point);
  const Dim depth = merge_dims(a->type().dim(-1), b->type().dim(b.rank() > 1 ? -2 : -1), "the inner sizes");
  if (!depth.is_static()) return to_int32(matmul(cast(a, DType::float64), b));
  Tensor total;
  for (int64_t first = 0; !total || first < depth.size(); first += kExactTerms) {
    const auto part = [&](Tensor x, int64_t axis) { return slice(x, {first}, {first + kExactTerms}, {axis}); };
    const Tensor product = cast(matmul(part(a, -1), part(b, b.rank() > 1 ? -2 : -1)), DType::int32);
    total = total ? total + product : product;
  }
  return differentiate_as(total, matmul(a, b));
}

Tensor integer_convolution(const OnnxNode& n, Tensor x, Tensor x_zero_point, Tensor weights,
                           Tensor weights_zero_point) {
  x = centred(x, x_zero_point ? to_scalar(x_zero_point) : Tensor());
  weights = centred(weights, weights_zero_point ? along(weights_zero_point, 0, weights) : Tensor());
  const Array terms = count_over(weights, axis_range(1, weights.rank()))->known();
  const DType exact = terms && terms.to_integers()[0] <= kExactTerms ? DType::float32 : DType::float64;
  return to_int32(convolve(as(x, exact), as(weights, exact), convolution_of(n, weights)));
}

Tensor matmul_integer(const OnnxNode& n) {
  return integer_product(n.input(0), n.optional_input(2), n.input(1), n.optional_input(3));
}

Tensor conv_integer(const OnnxNode& n) {
  return integer_convolution(n, n.input(0), n.optional_input(2), n.input(1), n.optional_input(3));
}

// The QLinear ops take each operand as its levels, its scale and its zero point, and then those two for the result.

Quantized operand_at(const OnnxNode& n, size_t first) {
  return {n.input(first), widened(n.input(first + 1)), n.optional_input(first + 2)};
}

Tensor qlinear_matmul(const OnnxNode& n) {
  const Quantized a = operand_at(n, 0);
  const Quantized b = operand_at(n, 3);
  const Tensor product = integer_product(a.levels, a.zero_point, b.levels, b.zero_point);
  return requantize(product * (by_row(a.scale) * b.scale / n.input(6)), n.input(7), a.levels.dtype());
}

Tensor qlinear_conv(const OnnxNode& n) {
  const Quantized x = operand_at(n, 0);
  const Quantized weights = operand_at(n, 3);
  Tensor sums = integer_convolution(n, x.levels, x.zero_point, weights.levels, weights.zero_point);
  if (n.optional_input(8)) sums = sums + per_channel(n.input(8), sums);
  return requantize(sums * along(x.scale * weights.scale / n.input(6), 1, sums), n.input(7), x.levels.dtype());
}

Tensor dequantized_at(const OnnxNode& n, size_t first) { return dequantize(operand_at(n, first)); }

Tensor quantized_at(const OnnxNode& n, size_t first, Tensor y) {
  return requantize(y / n.input(first), n.optional_input(first + 1), n.input(0).dtype());
}

template <Tensor (*Function)(const Operand&, const Operand&)>
Tensor qlinear_binary(const OnnxNode& n) {
  return quantized_at(n, 6, Function(dequantized_at(n, 0), dequantized_at(n, 3)));
}

Tensor qlinear_leaky_relu(const OnnxNode& n) {
  return quantized_at(n, 3, Activation{Activation::Kind::leaky_relu, n.attr("alpha", 0.01f)}(dequantized_at(n, 0)));
}

Tensor qlinear_global_average_pool(const OnnxNode& n) {
  const int shift = n.flag("channels_last");
  return quantized_at(n, 3, mean(dequantized_at(n, 0), axis_range(2 - shift, n.input(0).rank() - shift), keep_dims));
}

Tensor qlinear_concat(const OnnxNode& n) {
  std::vector<Operand> parts;
  for (size_t first = 2; n.optional_input(first); first += 3) parts.emplace_back(dequantized_at(n, first));
  return requantize(concatenate(parts, n.attr<int64_t>("axis")) / n.input(0), n.input(1), DType::uint8);
}

Tensor qgemm(const OnnxNode& n) {
  const Quantized a = operand_at(n, 0);
  const Quantized b = operand_at(n, 3);
  const auto oriented = [&](Tensor x, const char* flag) { return n.flag(flag) ? transpose(x, {1, 0}) : x; };
  Tensor sums = integer_product(oriented(a.levels, "transA"), a.zero_point, oriented(b.levels, "transB"), b.zero_point);
  if (n.optional_input(6)) sums = sums + n.input(6);
  const Tensor scale = n.attr("alpha", 1.0f) * a.scale * b.scale;
  return n.optional_input(7) ? requantize(sums * (scale / n.input(7)), n.optional_input(8), a.levels.dtype())
                             : sums * scale;
}

Tensor matmul_integer_to_float(const OnnxNode& n) {
  return scaled_product({n.input(0), n.input(2), n.optional_input(4)}, {n.input(1), n.input(3), n.optional_input(5)},
                        n.optional_input(6));
}

Tensor dynamic_quantize_matmul(const OnnxNode& n) {
  return scaled_product(quantize_dynamically(n.input(0)), operand_at(n, 1), n.optional_input(4));
}

/// Splits each byte along the last axis into fields of `bits`, lowest first.
Tensor unpack_bytes(Tensor bytes, int64_t bits) {
  const Tensor shifts = cast(iota(to_indices(graph_of(bytes), 8 / bits)) * bits, DType::uint8);
  const Tensor fields = right_shift(expand_dims(bytes, {-1}), shifts) & ((1 << bits) - 1);
  return merge_axes(fields, bytes.rank() - 1, bytes.rank() + 1);
}

/// The weights are [N, blocks, bytes], with a scale and a zero point for each block of a row.
Tensor matmul_n_bits(const OnnxNode& n) {
  const Tensor a = n.input(0);
  const int64_t bits = n.attr("bits", 4);
  const auto rows = n.attr<int64_t>("N");
  const auto depth = n.attr<int64_t>("K");
  const auto block = n.attr<int64_t>("block_size");
  if (bits != 2 && bits != 4 && bits != 8) unsupported("weights of {} bits are not supported", bits);
  if (block < 1) fail("the attribute 'block_size' cannot be {}", block);
  n.ignore("accuracy_level");  // The least accuracy that will do.

  const Tensor positions = iota(to_indices(n.graph(), depth));
  const auto as_rows = [&](Tensor x) { return reshape(x, {rows, -1}); };
  const auto by_block = [&](Tensor x) { return as(take(x, truncate_divide(positions, block), 1), a.dtype()); };
  Operand zero_point = 1 << (bits - 1);
  if (const Tensor given = n.optional_input(3)) {
    zero_point = by_block(is_float(given.dtype()) ? as_rows(given) : unpack_bytes(as_rows(given), bits));
  }
  const Tensor levels = cast(slice(unpack_bytes(as_rows(n.input(1)), bits), {0}, {depth}, {1}), a.dtype());
  const Tensor product = matmul(a, transpose((levels - zero_point) * by_block(as_rows(n.input(2))), {1, 0}));
  return n.optional_input(5) ? product + n.input(5) : product;
}

/// The weights are N rows of K codes, two to a byte with the first on top. Each block of codes has a scale.
Tensor matmul_bnb4(const OnnxNode& n) {
  constexpr int64_t kNormalFloat = 1;
  // Quantiles of the normal distribution, and floats of a sign and three bits in twelfths.
  const std::vector<float> quantiles{-1.0f,      -0.6961928f, -0.5250731f, -0.3949175f, -0.2844414f, -0.1847734f,
                                     -0.09105f,  0.0f,        0.0795803f,  0.1609302f,  0.2461123f,  0.3379152f,
                                     0.4407098f, 0.562617f,   0.7229568f,  1.0f};
  const std::vector<float> twelfths{0, 0.0625, 8, 12, 4, 6, 2, 3, 0, -0.0625, -8, -12, -4, -6, -2, -3};
  const auto kind = n.attr<int64_t>("quant_type");
  const auto block = n.attr<int64_t>("block_size");
  if (kind < 0 || kind > kNormalFloat) unsupported("the quant_type {} is not supported", kind);
  if (block < 1) fail("the attribute 'block_size' cannot be {}", block);
  if (!n.flag("transB", true)) unsupported("only the default of the attribute 'transB' is supported");
  n.ignore("training_mode");  // A hint for kernels.

  const Tensor a = n.input(0);
  const Tensor table =
      kind == kNormalFloat ? constant(n.graph(), Array(quantiles)) : constant(n.graph(), Array(twelfths)) / 12;
  const Tensor bytes = reshape(n.input(1), {-1});
  const Tensor codes = reshape(stack({right_shift(bytes, 4), bytes & 15}, 1), {-1});
  const Shape shape{n.attr<int64_t>("N"), n.attr<int64_t>("K")};
  const Tensor positions = iota(to_indices(n.graph(), element_count(shape)));
  const Tensor weights = as(take(table, take(codes, positions)), a.dtype()) *
                         take(reshape(n.input(2), {-1}), truncate_divide(positions, block));
  return matmul(a, transpose(reshape(weights, shape), {1, 0}));
}

/// Looks up rows of a table that has a scale and a zero point for each block along another axis.
Tensor gather_block_quantized(const OnnxNode& n) {
  const Tensor table = n.input(0);
  const Tensor indices = n.input(1);
  const int gathered_axis = wrap_axis(n.attr("gather_axis", 0), table.rank());
  const int blocked_axis = wrap_axis(n.attr("quantize_axis", 1), table.rank());
  const int64_t bits = n.attr("bits", 4);
  const int64_t block = n.attr("block_size", 128);
  const bool is_packed = table.dtype() == DType::uint8;
  if (gathered_axis == blocked_axis) unsupported("blocks along the gathered axis are not supported");
  if (is_packed && blocked_axis != table.rank() - 1) unsupported("bytes must be packed along the last axis");
  if (bits != 2 && bits != 4 && bits != 8) unsupported("weights of {} bits are not supported", bits);
  if (block < 1) fail("the attribute 'block_size' cannot be {}", block);

  const auto rows_of = [&](Tensor x) { return take(x, indices, gathered_axis); };
  const auto levels_of = [&](Tensor x) {
    return cast(is_packed ? unpack_bytes(rows_of(x), bits) : rows_of(x), n.input(2).dtype());
  };
  const Tensor levels = levels_of(table);
  const int axis = blocked_axis < gathered_axis ? blocked_axis : blocked_axis + indices.rank() - 1;
  const auto by_block = [&](Tensor x) { return take(x, truncate_divide(iota(dim_of(levels, axis)), block), axis); };
  const Operand middle = is_packed ? 1 << (bits - 1) : 0;
  return subtract(levels, n.optional_input(3) ? Operand(by_block(levels_of(n.input(3)))) : middle) *
         by_block(rows_of(n.input(2)));
}

constexpr Operands kAll = Operands::all();
constexpr Operands kNone = Operands::none();

constexpr Lowering kQuantization[] = {
    {"QuantizeLinear", 10, quantize_linear, {0, 1}},
    {"DequantizeLinear", 10, dequantize_linear, {0, 1}},
    {"DynamicQuantizeLinear", 11, dynamic_quantize_linear},
    {"MatMulInteger", 10, matmul_integer, kNone},
    {"ConvInteger", 10, conv_integer, kNone},
    {"QLinearMatMul", 10, qlinear_matmul, kNone},
    {"QLinearConv", 10, qlinear_conv, kNone},

    {"com.microsoft.QuantizeLinear", 1, quantize_linear, {0, 1}},
    {"com.microsoft.DequantizeLinear", 1, dequantize_linear, {0, 1}},
    {"com.microsoft.QLinearAdd", 1, qlinear_binary<add>, kNone},
    {"com.microsoft.QLinearMul", 1, qlinear_binary<multiply>, kNone},
    {"com.microsoft.QLinearSigmoid", 1,
     [](const OnnxNode& n) { return quantized_at(n, 3, sigmoid(dequantized_at(n, 0))); }, kNone},
    {"com.microsoft.QLinearLeakyRelu", 1, qlinear_leaky_relu, kNone},
    {"com.microsoft.QLinearGlobalAveragePool", 1, qlinear_global_average_pool, kNone},
    {"com.microsoft.QLinearConcat", 1, qlinear_concat, kNone},
    {"com.microsoft.QGemm", 1, qgemm},
    {"com.microsoft.MatMulIntegerToFloat", 1, matmul_integer_to_float, kAll, {6}},
    {"com.microsoft.DynamicQuantizeMatMul", 1, dynamic_quantize_matmul, kAll, {4}},
    {"com.microsoft.MatMulNBits", 1, matmul_n_bits, kAll, {5}},
    {"com.microsoft.MatMulBnb4", 1, matmul_bnb4},
    {"com.microsoft.GatherBlockQuantized", 1, gather_block_quantized},
};

}  // namespace

Tensor dequantize(const Quantized& x) { return centred(x.levels, x.zero_point) * x.scale; }

Tensor scaled_product(const Quantized& a, const Quantized& b, Tensor bias) {
  const Tensor sums = integer_product(a.levels, a.zero_point, b.levels, b.zero_point);
  const Tensor product = as(cast_with_surrogate(sums, DType::float32) * (by_row(a.scale) * b.scale), b.scale.dtype());
  return bias ? product + bias : product;
}

Lowerings quantization_lowerings() { return kQuantization; }

}  // namespace regraft::onnx
