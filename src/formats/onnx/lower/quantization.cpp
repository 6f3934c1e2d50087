// Quantisation and packing.
#include "formats/onnx/lower/quantization.h"

#include <bit>
#include <cstdint>

#include "formats/onnx/lower/common.h"
#include "nn/quantization.h"

namespace regraft::onnx {
namespace {

using namespace ops;

int64_t checked_block_size(int64_t size, int64_t least = 1) {
  if (size < least) fail("the attribute 'block_size' cannot be {}", size);
  return size;
}

Granularity granularity_of(const OnnxNode& n) {
  return {n.attr("axis", 1), checked_block_size(n.attr("block_size", 0), 0)};
}

Tensor quantize_linear(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const Granularity each = granularity_of(n);
  const Tensor zero_point = each.spread(n.optional_input(2), x);
  const DType precision = n.dtype("precision", to_float(n.input(1)).dtype());
  return quantize(widened(as(x, precision) / as(each.spread(n.input(1), x), precision)), zero_point,
                  n.dtype("output_dtype", zero_point ? zero_point.dtype() : DType::uint8), n.flag("saturate", true));
}

Tensor dequantize_linear(const OnnxNode& n) {
  const DType dtype = n.dtype("output_dtype", to_float(n.input(1)).dtype());
  return as(
      dequantize({n.input(0), n.input(1), n.optional_input(2)}, granularity_of(n), promote(dtype, DType::float32)),
      dtype);
}

Tensors dynamic_quantize_linear(const OnnxNode& n) {
  const auto [levels, scale, zero_point] = quantize_dynamically(n.input(0));
  return {levels, scale, zero_point};
}

Quantized unscaled_at(const OnnxNode& n, size_t input) { return {n.input(input), {}, n.optional_input(input + 2)}; }
Tensor matmul_integer(const OnnxNode& n) { return integer_matmul(unscaled_at(n, 0), unscaled_at(n, 1)); }

Tensor conv_integer(const OnnxNode& n) {
  return integer_conv(unscaled_at(n, 0), unscaled_at(n, 1), convolution_of(n, n.input(1)));
}

// The QLinear ops take each operand as its levels, its scale and its zero point, and then those two for the result.

Quantized operand_at(const OnnxNode& n, size_t first) {
  return {n.input(first), widened(n.input(first + 1)), n.optional_input(first + 2)};
}

Tensor dequantized_at(const OnnxNode& n, size_t first) { return dequantize(operand_at(n, first)); }

/// `y * factor` as the result, whose scale is input `first`.
Tensor quantized_at(const OnnxNode& n, size_t first, Tensor y, Tensor factor = {}) {
  const Tensor zero_point = n.optional_input(first + 1);
  y = factor ? y * (factor / n.input(first)) : y / n.input(first);
  return stop_gradient(quantize(y, zero_point, (zero_point ? zero_point : n.input(0)).dtype()));
}

Tensor qlinear_matmul(const OnnxNode& n) {
  const Quantized a = operand_at(n, 0);
  const Quantized b = operand_at(n, 3);
  return quantized_at(n, 6, integer_matmul(a, b), product_scale(a, b));
}

Tensor qlinear_conv(const OnnxNode& n) {
  const Quantized x = operand_at(n, 0);
  const Quantized weights = operand_at(n, 3);
  const Tensor sums = integer_conv(x, weights, convolution_of(n, weights.levels));
  return quantized_at(n, 6, add_bias(sums, per_channel(n.optional_input(8), sums)),
                      Granularity{1}.spread(x.scale * weights.scale, sums));
}

template <Tensor (*Function)(const Operand&, const Operand&)>
Tensor qlinear_binary(const OnnxNode& n) {
  return quantized_at(n, 6, Function(dequantized_at(n, 0), dequantized_at(n, 3)));
}

Tensor qlinear_leaky_relu(const OnnxNode& n) {
  return quantized_at(n, 3, leaky_relu(dequantized_at(n, 0), n.attr("alpha", 0.01f)));
}

Tensor qlinear_global_average_pool(const OnnxNode& n) {
  const int shift = n.flag("channels_last");
  return quantized_at(n, 3, mean(dequantized_at(n, 0), axis_range(2 - shift, n.input(0).rank() - shift), keep_dims));
}

Tensor qlinear_average_pool(const OnnxNode& n) {
  const int64_t channels = n.flag("channels_last") ? -1 : 1;
  return quantized_at(n, 3, moveaxis(average_pool_of(n, moveaxis(dequantized_at(n, 0), channels, 1)), 1, channels));
}

/// It has the opset of the Softmax that it was.
Tensor qlinear_softmax(const OnnxNode& n) {
  const Tensor x = dequantized_at(n, 0);
  const bool flattens = n.attr<int64_t>("opset") < 13;
  const int64_t axis = n.attr("axis", -1);
  return quantized_at(n, 3, flattens ? reshape(softmax(flatten_2d(x, axis)), shape_of(x)) : softmax(x, axis));
}

Tensor qlinear_where(const OnnxNode& n) {
  n.input(8);  // Here the zero point is required.
  return quantized_at(n, 7, where(n.input(0), dequantized_at(n, 1), dequantized_at(n, 4)));
}

Tensor qlinear_concat(const OnnxNode& n) {
  std::vector<Operand> parts;
  for (size_t first = 2; n.optional_input(first); first += 3) parts.emplace_back(dequantized_at(n, first));
  n.input(1);  // Here the zero point is required.
  return quantized_at(n, 0, concatenate(parts, n.attr<int64_t>("axis")));
}

Tensor qgemm(const OnnxNode& n) {
  Quantized a = operand_at(n, 0);
  Quantized b = operand_at(n, 3);
  if (n.flag("transA")) a.levels = transpose(a.levels, {1, 0});
  if (n.flag("transB")) b.levels = transpose(b.levels, {1, 0});
  const Tensor sums = add_bias(integer_matmul(a, b), n.optional_input(6));
  const Tensor scale = n.attr("alpha", 1.0f) * a.scale * b.scale;
  return n.optional_input(7) ? quantized_at(n, 7, sums, scale) : sums * scale;
}

Tensor matmul_integer_to_float(const OnnxNode& n) {
  return add_bias(
      quantized_matmul({n.input(0), n.input(2), n.optional_input(4)}, {n.input(1), n.input(3), n.optional_input(5)}),
      n.optional_input(6));
}

Tensor dynamic_quantize_matmul(const OnnxNode& n) {
  return add_bias(quantized_matmul(quantize_dynamically(n.input(0)), operand_at(n, 1)), n.optional_input(4));
}

/// The zero point of packed levels that have none.
Tensor middle_level(const OnnxNode& n, int64_t bits) {
  if (bits != 2 && bits != 4 && bits != 8) unsupported("weights of {} bits are not supported", bits);
  return to_indices(n.graph(), 1 << (bits - 1));
}

/// The weights are [N, blocks, bytes], with a scale and a zero point for each block of a row.
Tensor n_bits_weights(const OnnxNode& n, DType dtype) {
  const int64_t bits = n.attr("bits", 4);
  n.expect_default("weight_prepacked");
  // The least accuracy that will do for the input.
  constexpr int64_t kInt8Accuracy = 4;
  const bool allows_fixed_point =
      n.attr("accuracy_level", 0) == kInt8Accuracy && (!n.optional_input(3) || n.input(3).dtype() == DType::uint8);
  const auto as_rows = [&](Tensor x) { return reshape(x, {n.attr<int64_t>("N"), -1}); };
  const Tensor zero_point = n.optional_input(3) ? as_rows(n.input(3)) : middle_level(n, bits);
  const QuantizedLayout layout{1, checked_block_size(n.attr<int64_t>("block_size")), n.attr<int64_t>("K"), bits,
                               allows_fixed_point};
  return dequantize_matrix({as_rows(n.input(1)), as_rows(n.input(2)), zero_point}, layout, dtype);
}

Tensor matmul_n_bits(const OnnxNode& n) {
  // 16-bit floats are rounded once, at the end.
  const Tensor a = widened(n.input(0));
  const Tensor weights = n_bits_weights(n, a.dtype());
  const Tensor bias = n.optional_input(5) ? widened(n.input(5)) : Tensor();
  return as(add_bias(matmul(a, transpose(weights, {1, 0})), bias), n.input(0).dtype());
}

/// The weights are N rows of K codes, two to a byte with the first on top. Each block of codes has a scale.
Tensor bnb4_weights(const OnnxNode& n, DType dtype) {
  constexpr int64_t kNormalFloat = 1;
  // Quantiles of the normal distribution, and floats of a sign and three bits in twelfths.
  const std::vector<float> quantiles{-1.0f,      -0.6961928f, -0.5250731f, -0.3949175f, -0.2844414f, -0.1847734f,
                                     -0.09105f,  0.0f,        0.0795803f,  0.1609302f,  0.2461123f,  0.3379152f,
                                     0.4407098f, 0.562617f,   0.7229568f,  1.0f};
  const std::vector<float> twelfths{0, 0.0625, 8, 12, 4, 6, 2, 3, 0, -0.0625, -8, -12, -4, -6, -2, -3};
  const auto kind = n.attr<int64_t>("quant_type");
  const Granularity blocks{0, checked_block_size(n.attr<int64_t>("block_size"))};
  if (kind < 0 || kind > kNormalFloat) unsupported("the quant_type {} is not supported", kind);
  if (!n.flag("transB", true)) unsupported("only the default of the attribute 'transB' is supported");
  n.ignore("training_mode");  // A hint for kernels.

  const Tensor table =
      kind == kNormalFloat ? constant(n.graph(), Array(quantiles)) : constant(n.graph(), Array(twelfths)) / 12;
  const Tensor bytes = reshape(n.input(1), {-1});
  const Tensor codes = reshape(stack({right_shift(bytes, 4), bytes & 15}, 1), {-1});
  const Shape shape{n.attr<int64_t>("N"), n.attr<int64_t>("K")};
  const Tensor levels = take(table, slice(codes, {0}, {element_count(shape)}, {0}));
  return reshape(dequantize({levels, reshape(n.input(2), {-1})}, blocks, dtype), shape);
}

Tensor matmul_bnb4(const OnnxNode& n) {
  return matmul(n.input(0), transpose(bnb4_weights(n, n.input(0).dtype()), {1, 0}));
}

/// Looks up rows of a table that has a scale and a zero point for each block along another axis.
Tensor gather_block_quantized(const OnnxNode& n) {
  const Tensor table = n.input(0);
  const Tensor indices = n.input(1);
  const int gathered_axis = wrap_axis(n.attr("gather_axis", 0), table.rank());
  const int blocked_axis = wrap_axis(n.attr("quantize_axis", 1), table.rank());
  const int64_t bits = n.attr("bits", 4);
  const bool is_packed = table.dtype() == DType::uint8;
  if (gathered_axis == blocked_axis) unsupported("blocks along the gathered axis are not supported");
  if (is_packed && blocked_axis != table.rank() - 1) unsupported("bytes must be packed along the last axis");

  const auto rows_of = [&](Tensor x) { return take(x, indices, gathered_axis); };
  const auto levels_of = [&](Tensor x) { return is_packed ? unpack_bytes(rows_of(x), bits) : rows_of(x); };
  Quantized rows{levels_of(table), rows_of(n.input(2)), n.optional_input(3) ? levels_of(n.input(3)) : Tensor()};
  if (is_packed && !rows.zero_point) rows.zero_point = middle_level(n, bits);
  const int axis = blocked_axis < gathered_axis ? blocked_axis : blocked_axis + indices.rank() - 1;
  return dequantize(rows, {axis, checked_block_size(n.attr("block_size", 128))}, rows.scale.dtype());
}

// Pack and Unpack regroup digits, least significant first: codes into groups, groups into bits, bits into words.

struct Packing {
  int64_t radix;
  int64_t group_size;
  /// The bits that one group takes.
  int64_t width;
};

Packing packing_of(const OnnxNode& n) {
  if (n.has("bits")) {
    const auto bits = n.attr<int64_t>("bits");
    if (bits < 1 || bits > 8) fail("the attribute 'bits' must be from 1 to 8, but is {}", bits);
    return {int64_t{1} << bits, 1, bits};
  }
  const auto radix = n.attr<int64_t>("radix");
  const auto group_size = n.attr<int64_t>("group_size");
  if (radix < 2 || radix > 256 || group_size < 1) fail("cannot pack groups of {} in the radix {}", group_size, radix);
  int64_t groups = 1;
  for (int64_t i = 0; i < group_size; ++i) {
    if (groups > INT64_MAX / radix) fail("groups of {} in the radix {} do not fit an int64", group_size, radix);
    groups *= radix;
  }
  return {radix, group_size, static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(groups - 1)))};
}

int64_t bits_of_word(DType dtype) {
  if (dtype != DType::uint8 && dtype != DType::uint32) fail("packed words must be uint8 or uint32, not {}", dtype);
  return dtype == DType::uint8 ? 8 : 32;
}

Array place_values(int64_t radix, int64_t count) {
  Shape values{1};
  while (std::ssize(values) < count) values.push_back(values.back() * radix);
  return Array(values);
}

Tensor runs_in(Tensor length, int64_t run) { return floor_divide(length + (run - 1), run); }

/// Makes a number of every `count` digits along the last axis, with zeros after the last digit.
Tensor join_digits(Tensor digits, int64_t radix, int64_t count) {
  const int last = digits.rank() - 1;
  const Tensor numbers = runs_in(dim_of(digits, last), count);
  const Tensor whole = pad(digits, Shape(last + 1), {Array(Shape(last)), numbers * count - dim_of(digits, last)});
  return sum(reshape(whole, {dims_between(digits, 0, last), numbers, count}) * place_values(radix, count), {-1});
}

/// The first `length` digits of the numbers along the last axis, which have `count` each.
Tensor split_digits(Tensor numbers, int64_t radix, int64_t count, Tensor length) {
  const Tensor digits = fmod(truncate_divide(expand_dims(numbers, {-1}), place_values(radix, count)), radix);
  return index(merge_axes(digits, digits.rank() - 2, digits.rank()), {Ellipsis{}, Slice{.stop = length}});
}

Tensor pack(const OnnxNode& n) {
  const auto [radix, group_size, width] = packing_of(n);
  const int64_t axis = n.attr("axis", -1);
  const DType word = n.dtype("output_type", DType::uint8);
  const Tensor groups = join_digits(moveaxis(as(n.input(0), DType::int64), axis, -1), radix, group_size);
  const Tensor bits = split_digits(groups, 2, width, dim_of(groups, -1) * width);
  return moveaxis(cast(join_digits(bits, 2, bits_of_word(word)), word), -1, axis);
}

Tensor unpack(const OnnxNode& n) {
  const auto [radix, group_size, width] = packing_of(n);
  const int64_t axis = n.attr("axis", -1);
  const int64_t word_bits = bits_of_word(n.input(0).dtype());
  const Tensor count = to_scalar(n.input(1));
  const Tensor used = runs_in(count, group_size) * width;
  Tensor words = moveaxis(as(n.input(0), DType::int64), axis, -1);
  words = require(words, (count >= 0) & equal(runs_in(used, word_bits), dim_of(words, -1)),
                  "the number of words does not fit the count of codes");
  const Tensor groups = join_digits(split_digits(words, 2, word_bits, used), 2, width);
  return moveaxis(cast(split_digits(groups, radix, group_size, count), DType::uint8), -1, axis);
}

constexpr Lowering kQuantization[] = {
    {"QuantizeLinear", 10, quantize_linear, {0, 1}},
    {"DequantizeLinear", 10, dequantize_linear, {0, 1}},
    {"DynamicQuantizeLinear", 11, dynamic_quantize_linear},
    {"MatMulInteger", 10, matmul_integer, kNoInputs},
    {"ConvInteger", 10, conv_integer, kNoInputs},
    {"QLinearMatMul", 10, qlinear_matmul, kNoInputs},
    {"QLinearConv", 10, qlinear_conv, kNoInputs},

    {"com.microsoft.QuantizeLinear", 1, quantize_linear, {0, 1}},
    {"com.microsoft.DequantizeLinear", 1, dequantize_linear, {0, 1}},
    {"com.microsoft.QLinearAdd", 1, qlinear_binary<add>, kNoInputs},
    {"com.microsoft.QLinearMul", 1, qlinear_binary<multiply>, kNoInputs},
    {"com.microsoft.QLinearSigmoid", 1,
     [](const OnnxNode& n) { return quantized_at(n, 3, sigmoid(dequantized_at(n, 0))); }, kNoInputs},
    {"com.microsoft.QLinearLeakyRelu", 1, qlinear_leaky_relu, kNoInputs},
    {"com.microsoft.QLinearGlobalAveragePool", 1, qlinear_global_average_pool, kNoInputs},
    {"com.microsoft.QLinearAveragePool", 1, qlinear_average_pool, kNoInputs},
    {"com.microsoft.QLinearSoftmax", 1, qlinear_softmax, kNoInputs},
    {"com.microsoft.QLinearWhere", 1, qlinear_where, kNoInputs},
    {"com.microsoft.QLinearConcat", 1, qlinear_concat, kNoInputs},
    {"com.microsoft.QGemm", 1, qgemm},
    {"com.microsoft.MatMulIntegerToFloat", 1, matmul_integer_to_float, kAllInputs, {6}},
    {"com.microsoft.DynamicQuantizeMatMul", 1, dynamic_quantize_matmul, kAllInputs, {4}},
    {"com.microsoft.MatMulNBits", 1, matmul_n_bits, kAllInputs, {5}},
    {"com.microsoft.MatMulBnb4", 1, matmul_bnb4},
    {"com.microsoft.GatherBlockQuantized", 1, gather_block_quantized},

    {"Pack", 29, pack, kNoInputs},
    {"Unpack", 29, unpack, kNoInputs},
};

}  // namespace

Tensor unpacked_weights(const OnnxNode& n) {
  return (n.op() == "MatMulNBits" ? n_bits_weights : bnb4_weights)(n, DType::float32);
}

Lowerings quantization_lowerings() { return kQuantization; }

}  // namespace regraft::onnx
