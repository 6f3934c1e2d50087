#include "nn/quantization.h"

#include "array/index_math.h"
#include "ops/all.h"
#include "ops/arrays.h"
#include "ops/operands.h"
#include "ops/surrogate.h"

namespace regraft::ops {
namespace {

/// float32 adds up this many products of two 8-bit differences exactly, and has the fastest kernels.
constexpr int64_t kExactTerms = 256;

bool is_single(Tensor x) { return x->type().element_count() == 1; }

void expect_bytes(DType dtype) {
  if (size_of(dtype) != 1 || !is_integer(dtype)) unsupported("only 8-bit integers are supported, not {}", dtype);
}

Tensor centred_levels(Tensor x, Tensor zero_point) {
  expect_bytes(x.dtype());
  x = cast_with_surrogate(x, DType::float32);
  return zero_point ? x - zero_point : x;
}

Tensor by_row(Tensor parameter) {
  return parameter && parameter.rank() == 1 && !is_single(parameter) ? expand_dims(parameter, {1}) : parameter;
}

Tensor cast_straight_through(Tensor x, DType dtype) { return differentiate_as(cast(x, dtype), x); }

/// Levels that were just rounded may pass a gradient on, which stored ones cannot.
bool may_have_surrogate(Tensor levels) { return levels->producer().def->decompose != nullptr; }

Tensor dequantize_in_floats(const Quantized& x, const Granularity& granularity, DType dtype) {
  Tensor levels = cast_with_surrogate(x.levels, dtype);
  if (x.zero_point) levels = levels - as(granularity.spread(x.zero_point, levels), dtype);
  return levels * as(granularity.spread(x.scale, levels), dtype);
}

Quantized unpacked(Quantized x, const QuantizedLayout& layout) {
  if (layout.bits != 8) x.levels = unpack_bytes(x.levels, layout.bits);
  if (x.levels->type().dim(1) != layout.columns) x.levels = slice(x.levels, {0}, {layout.columns}, {1});
  if (x.zero_point && layout.is_packed(x.zero_point->type())) x.zero_point = unpack_bytes(x.zero_point, layout.bits);
  return x;
}

Granularity blocks_of(const QuantizedLayout& layout) {
  return layout.block_rows > 1 ? Granularity{0, layout.block_rows} : Granularity{1, layout.block_columns};
}

Tensors decompose_dequantize(const OpArgs& op) {
  const auto& layout = op.params<QuantizedLayout>();
  const Quantized x = unpacked({op.input(0), op.input(1), op.input(2)}, layout);
  const auto [axis, block] = blocks_of(layout);
  const Shape sizes{op.input(0)->type().dim(0).size(), layout.columns};
  if (sizes[axis] % block != 0) return {dequantize_in_floats(x, blocks_of(layout), DType::float32)};
  // Whole blocks broadcast. That is quicker in any runtime, and is found again when a converted model is loaded.
  const Shape grid = x.scale->type().static_shape();
  Shape split = grid;
  split.insert(split.begin() + axis + 1, block);
  Tensor zero_point = x.zero_point;
  if (zero_point.rank() > 0) zero_point = expand_dims(slice(zero_point, {0}, {grid[1]}, {1}), {axis + 1});
  const Tensor centred = cast(reshape(x.levels, split), DType::float32) - as(zero_point, DType::float32);
  return {reshape(centred * expand_dims(x.scale, {axis + 1}), sizes)};
}

/// Whether `dequantize_op` takes operands of these shapes.
bool fits(const QuantizedLayout& layout, const Type& levels, const Type& scale, const Type& zero_point) {
  const auto [block_rows, block_columns, columns, bits, allows_fixed_point] = layout;
  if (!levels.is_static() || !scale.is_static() || !zero_point.is_static() || levels.rank() != 2) return false;
  const bool is_packed = (bits == 2 || bits == 4) && levels.dtype == DType::uint8;
  if (!is_level(levels.dtype) || (bits != 8 && !is_packed) || std::min(block_rows, block_columns) != 1) return false;
  const Shape sizes = levels.static_shape();
  if (sizes[0] < 1 || columns < 1 || sizes[1] * (8 / bits) < columns) return false;
  Shape grid{(sizes[0] - 1) / block_rows + 1, (columns - 1) / block_columns + 1};
  if (scale.static_shape() != grid) return false;
  if (!layout.is_packed(zero_point)) return zero_point.rank() == 0 || zero_point.static_shape() == grid;
  grid[1] = divide_up(grid[1], 8 / bits);
  return zero_point.static_shape() == grid;
}

Types infer_dequantize(const InferArgs& op) {
  const auto& layout = op.params<QuantizedLayout>();
  const bool has_dtypes =
      op.input(1).dtype == DType::float32 && (op.input(2).dtype == DType::float32 || is_level(op.input(2).dtype));
  if (!has_dtypes || !fits(layout, op.input(0), op.input(1), op.input(2)))
    fail("the levels {} do not fit the scale {} and the zero point {}", op.input(0), op.input(1), op.input(2));
  return {{DType::float32, Dims{op.input(0).dim(0), layout.columns}}};
}

/// Without `emit`, which would spell out the decomposition for weights that are constants.
Tensor emit_dequantize(const Tensors& inputs, const QuantizedLayout& layout) {
  const Type type{DType::float32, Dims{inputs[0]->type().dim(0), layout.columns}};
  return emit_typed(graph_of(inputs[0]), {.def = &dequantize_op, .params = layout}, inputs, {{type}}).output();
}

Tensors dequantize_vjp(const VjpArgs& op) {
  const auto& layout = op.params<QuantizedLayout>();
  const Tensor scale = op.input(1);
  const Shape grid = scale->type().static_shape();
  const Shape sizes = op.output()->type().static_shape();
  const Shape block{std::min(layout.block_rows, sizes[0]), std::min(layout.block_columns, sizes[1])};
  const auto sum_blocks = [&](Tensor x) {
    const Tensor whole = pad(x, {0, 0}, {grid[0] * block[0] - sizes[0], grid[1] * block[1] - sizes[1]});
    return sum(reshape(whole, {grid[0], block[0], grid[1], block[1]}), {1, 3});
  };
  Tensors grads(3);
  if (op.wants(1))
    grads[1] = sum_blocks(op.grad() * emit_dequantize({op.input(0), ones_like(scale), op.input(2)}, layout));
  if (op.wants(2)) grads[2] = sum_like(-sum_blocks(op.grad()) * scale, op.input(2));
  return grads;
}

/// Of floats that hold differences of levels.
Tensor exact_matmul(Tensor left, Tensor right) {
  const int64_t inner = right.rank() > 1 ? -2 : -1;
  const Dim depth = merge_dims(left->type().dim(-1), right->type().dim(inner), "the inner sizes");
  if (!depth.is_static()) return cast(matmul(cast(left, DType::float64), right), DType::int32);
  Tensor total;
  for (int64_t first = 0; !total || first < depth.size(); first += kExactTerms) {
    const auto part = [&](Tensor x, int64_t axis) { return slice(x, {first}, {first + kExactTerms}, {axis}); };
    const Tensor product = cast(matmul(part(left, -1), part(right, inner)), DType::int32);
    total = total ? total + product : product;
  }
  return total;
}

Types infer_integer_matmul(const InferArgs& op) {
  const Facts a{{DType::int32, op.input(0).shape}};
  const Facts b{{DType::int32, op.input(1).shape}};
  const Facts* const operands[] = {&a, &b};
  const Type result = matmul_op.infer(InferArgs(operands, op.params<Matmul>()))[0];
  for (int i = 0; i < 2; ++i) {
    expect_bytes(op.input(i).dtype);
    const Type& zero_point = op.input(2 + i);
    expect_same_dtype(op.input(i), zero_point);
    const Dim count = zero_point.element_count();
    if (zero_point.rank() > 1 || (!compatible(count, 1) && !compatible(count, result.dim(i - 2))))
      fail("the zero point {} does not fit {}", zero_point, op.input(i));
  }
  return {result};
}

Tensors decompose_integer_matmul(const OpArgs& op) {
  const auto& how = op.params<Matmul>();
  const auto operand = [&](int i, bool is_transposed) {
    return is_transposed ? swapaxes(op.input(i), -1, -2) : op.input(i);
  };
  return {exact_matmul(centred_levels(operand(0, how.transpose_a), by_row(op.input(2))),
                       centred_levels(operand(1, how.transpose_b), op.input(3)))};
}

}  // namespace

constinit const OpDef dequantize_op{
    .name = "dequantize",
    .infer = infer_dequantize,
    // Without a rule of its own it would be decomposed, and the products that read it could no longer absorb it.
    .vjp = dequantize_vjp,
    .decompose = decompose_dequantize,
};

constinit const OpDef integer_matmul_op{
    .name = "integer_matmul", .infer = infer_integer_matmul, .decompose = decompose_integer_matmul};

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
  const auto [axis, block] = granularity;
  if (block > 0 && x.levels->type().is_static() && x.levels.rank() == 2 && !is_single(x.scale)) {
    const bool is_along_rows = wrap_axis(axis, 2) == 1;
    return dequantize_matrix(x, {is_along_rows ? 1 : block, is_along_rows ? block : 1, x.levels->type().dim(1).size()},
                             dtype);
  }
  return dequantize_in_floats(x, granularity, dtype);
}

Tensor dequantize_matrix(const Quantized& x, const QuantizedLayout& layout, DType dtype) {
  Tensor zero_point = x.zero_point ? x.zero_point : to_tensor(graph_of(x.levels), 0, DType::float32);
  if (dtype == DType::float64 || may_have_surrogate(x.levels) ||
      !fits(layout, x.levels->type(), x.scale->type(), zero_point->type()))
    return dequantize_in_floats(unpacked(x, layout), blocks_of(layout), dtype);
  if (!is_level(zero_point.dtype())) zero_point = as(zero_point, DType::float32);
  return as(emit_dequantize({x.levels, as(x.scale, DType::float32), zero_point}, layout), dtype);
}

Tensor round_to_levels(Tensor x, Tensor low, Tensor high, const SymmetricLevels& levels) {
  const Tensor bits = as(to_scalar(levels.bits), DType::int64);
  require(bits, (bits > 0) & (bits < (levels.is_signed ? 62 : 63)), "the number of bits is out of range");
  Shape powers(63);
  for (size_t i = 0; i < powers.size(); ++i) powers[i] = int64_t{1} << i;
  const Tensor count = take(constant(graph_of(x), Array(powers)), bits - int{levels.is_signed});
  const Tensor first = cast(levels.is_signed ? int{levels.is_narrow} - count : 0 * count, x.dtype());
  const Tensor last = cast(count - 1, x.dtype());
  const auto scale_for = [&](Tensor level, Tensor bound) {
    return where(level * bound > 0, level / bound, highest_value(x.dtype()));
  };
  // The side that needs the coarser levels keeps its bound, and the other moves outwards.
  const Tensor by_low = scale_for(first, low) < scale_for(last, high);
  const Tensor scale = minimum(scale_for(first, low), scale_for(last, high));
  const Tensor step = where(by_low, low / first, high / last);
  if (levels.saturates) x = clip(x, where(by_low, low, first * step), where(by_low, last * step, high));
  const Tensor scaled = x * scale;
  return stop_gradient((levels.rounds_halves_up ? floor(scaled + 0.5) : round(scaled)) * step);
}

Tensor integer_matmul(const Quantized& a, const Quantized& b) {
  const Tensor left = centred_levels(a.levels, by_row(a.zero_point));
  const Tensor right = centred_levels(b.levels, b.zero_point);
  const auto zero_point_of = [](const Quantized& x) {
    return x.zero_point ? x.zero_point : to_tensor(graph_of(x.levels), 0, x.levels.dtype());
  };
  const Tensors inputs{a.levels, b.levels, zero_point_of(a), zero_point_of(b)};
  const auto is_usual = [&](int i) {
    return inputs[i].rank() > 1 && inputs[2 + i].rank() <= 1 && inputs[2 + i].dtype() == inputs[i].dtype();
  };
  const Tensor total =
      is_usual(0) && is_usual(1) ? emit(integer_matmul_op, inputs, Matmul{}) : exact_matmul(left, right);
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
