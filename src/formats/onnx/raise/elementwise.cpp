// Arithmetic, comparisons, bit operations and casts.
#include "ops/elementwise.h"

#include <bit>

#include "array/narrow_dtypes.h"
#include "formats/onnx/raise/table.h"

namespace regraft::onnx {
namespace {

using namespace ops;

bool is_lone_number(Tensor x) { return x.has_rank() && x.rank() == 0; }

Tensor raise_fmod(const CoreNode& n) {
  const Tensor a = n.input(0);
  const Tensor b = n.input(1);
  // onnxruntime's own goes through floats, which rounds large integers.
  if (is_integer(n.dtype())) return a - truncate_divide(a, b) * b;
  n.need(10, "the remainder of floats");
  return n.as("Mod", {a, b}, {{"fmod", true}});
}

Tensor raise_power(const CoreNode& n) {
  if (is_integer(n.dtype())) n.need(12, "a power of integers");
  return n.as("Pow", n.inputs());
}

template <bool Larger>
Tensor extreme(const CoreNode& n) {
  const Tensor a = n.input(0);
  const Tensor b = n.input(1);
  // onnxruntime's vectorised comparison of int64 looks only at the low halves.
  if (is_float(n.dtype()) || (n.dtype() == DType::int32 && n.opset() >= 12))
    return n.as(Larger ? "Max" : "Min", {a, b});
  return Larger ? where(a < b, b, a) : where(a < b, a, b);
}

Tensor raise_clip(const CoreNode& n) {
  const Tensor low = n.input(1);
  const Tensor high = n.input(2);
  const bool has_kernel = n.dtype() == DType::float64 ? n.opset() >= 12 : is_float(n.dtype());
  if (has_kernel && is_lone_number(low) && is_lone_number(high)) {
    if (n.opset() >= 11) return n.as("Clip", n.inputs());
    if (low->known() && high->known()) {
      return n.as("Clip", {n.input(0)},
                  {{"min", low->known().to_doubles()[0]}, {"max", high->known().to_doubles()[0]}});
    }
  }
  return minimum(maximum(n.input(0), low), high);
}

Tensor raise_round(const CoreNode& n) {
  if (n.opset() >= 11) return n.as("Round", n.inputs());
  const Tensor below = floor(n.input(0));
  const Tensor fraction = n.input(0) - below;
  const Tensor is_odd = floor(below * 0.5) * 2 < below;
  return where((fraction > 0.5) | (equal(fraction, 0.5) & is_odd), below + 1, below);
}

Tensor raise_relu(const CoreNode& n) { return is_float(n.dtype()) ? n.as("Relu", n.inputs()) : maximum(n.input(0), 0); }

Tensor raise_equal(const CoreNode& n) {
  const Tensor a = n.input(0);
  const Tensor b = n.input(1);
  if (!is_float(n.dtype()) || n.opset() >= 11) return n.as("Equal", {a, b});
  const auto is_nan = [](Tensor x) { return standard("IsNaN", {x}, {DType::boolean, x.shape()}); };
  return ~((a < b) | (b < a) | is_nan(a) | is_nan(b));
}

Tensor raise_less_equal(const CoreNode& n) {
  const Tensor a = n.input(0);
  const Tensor b = n.input(1);
  if (n.opset() >= 12) return n.as("LessOrEqual", {a, b});
  return is_float(n.dtype()) ? (a < b) | equal(a, b) : ~(b < a);
}

/// The remainder of an unsigned integer, without Mod, which came with opset 10.
Tensor low_part(Tensor x, uint64_t base) { return x - truncate_divide(x, base) * base; }

/// Looks up each pair of hexadecimal digits in a table.
template <class Operation>
Tensor bitwise_by_table(const CoreNode& n) {
  constexpr uint64_t kBase = 16;
  std::vector<uint64_t> table;
  for (uint64_t pair = 0; pair < kBase * kBase; ++pair) table.push_back(Operation()(pair / kBase, pair % kBase));
  const Tensor results = constant(n.graph(), Array(Shape(table.begin(), table.end())));
  Shape places;
  for (int bit = 0; bit < bit_width(n.dtype()); bit += 4) places.push_back(int64_t{1} << bit);
  const Tensor weights = constant(n.graph(), Array(places).cast(DType::uint64));
  const auto digits = [&](Tensor x) {
    return low_part(truncate_divide(expand_dims(cast(x, DType::uint64), {-1}), weights), kBase);
  };
  const Tensor found = take(results, cast(digits(n.input(0)) * kBase + digits(n.input(1)), DType::int64));
  // onnxruntime's ReduceSum may round large integers.
  const Tensor parts = cast(found, DType::uint64) * weights;
  Tensor total = take(parts, 0, -1);
  for (size_t i = 1; i < places.size(); ++i) total = total + take(parts, i, -1);
  return cast(total, n.dtype());
}

template <class Operation>
Tensor logical_or_bitwise(const CoreNode& n, const std::string& op) {
  if (n.dtype() == DType::boolean) return n.as(op, n.inputs());
  return n.opset() >= kBitwiseSince ? n.as("Bitwise" + op, n.inputs()) : bitwise_by_table<Operation>(n);
}

Tensor raise_and(const CoreNode& n) {
  const std::optional<Shape> mask = is_lone_number(n.input(1)) ? known_integers(n.input(1)) : std::nullopt;
  const uint64_t base = mask ? static_cast<uint64_t>(mask->front()) + 1 : 0;
  if (n.opset() < kBitwiseSince && n.dtype() != DType::boolean && std::has_single_bit(base))
    return cast(low_part(cast(n.input(0), DType::uint64), base), n.dtype());
  return logical_or_bitwise<std::bit_and<>>(n, "And");
}

Tensor raise_invert(const CoreNode& n) {
  return n.dtype() == DType::boolean ? n.as("Not", n.inputs())
                                     : constant(n.graph(), Array::scalar(-1).cast(n.dtype())) - n.input(0);
}

/// ONNX shifts only unsigned integers, and leaves a shift by their whole width undefined.
Tensor shift_bits(const CoreNode& n, Tensor x, const std::string& direction) {
  n.need(11, "a shift of bits");
  const Tensor count = cast(n.input(1), DType::uint64);
  const Type wide{DType::uint64, n.type().shape};
  const Tensor shifted = standard("BitShift", {cast(x, DType::uint64), count}, wide, {{"direction", direction}});
  return cast(shifted * cast(count < 64, DType::uint64), n.dtype());
}

Tensor raise_right_shift(const CoreNode& n) {
  const Tensor x = n.input(0);
  if (is_unsigned(n.dtype())) return shift_bits(n, x, "RIGHT");
  const Tensor shifted = shift_bits(n, where(x < 0, ~x, x), "RIGHT");
  return where(x < 0, ~shifted, shifted);
}

int first_opset_with(DType dtype) {
  if (dtype == DType::bfloat16) return 13;
  if (dtype >= DType::float8_e4m3fn && dtype <= DType::float8_e5m2fnuz) return 19;
  if (dtype == DType::int4 || dtype == DType::uint4) return 21;
  if (dtype == DType::float4_e2m1fn) return 23;
  if (dtype == DType::float8_e8m0fnu) return 24;
  if (dtype == DType::int2 || dtype == DType::uint2) return 25;
  return is_storage(dtype) ? 28 : 1;
}

Tensor raise_cast(const CoreNode& n) {
  const DType to = n.type().dtype;
  for (const DType dtype : {n.dtype(), to}) n.need(first_opset_with(dtype), to_string(dtype));
  Attributes attrs{{"to", to}};
  if (is_storage(to) && bit_width(to) == 8) attrs["saturate"] = false;
  if (to == DType::float8_e8m0fnu) attrs["round_mode"] = std::string("nearest");
  if (!is_storage_integer(to)) return n.as("Cast", n.inputs(), attrs);
  // ONNX rounds and wraps, where the core op truncates and saturates.
  const FiniteRange limits = limits_of(to);
  const Tensor bounded = clip(cast(n.input(0), DType::float32), limits.lowest, limits.highest);
  return n.as("Cast", {cast(bounded, DType::int8)}, attrs);
}

constexpr Raising kElementwiseRaisings[] = {
    {&add_op, "Add", kWide},
    {&subtract_op, "Sub", kWide},
    {&multiply_op, "Mul", kWide},
    {&divide_op, "Div", kWide},
    {&fmod_op, raise_fmod, kWide},
    {&power_op, raise_power, kNumbers},
    {&maximum_op, extreme<true>, kWide},
    {&minimum_op, extreme<false>, kWide},
    {&clip_op, raise_clip, kWide},
    {&negative_op, "Neg", kSignless},
    {&abs_op, "Abs", kWide},
    {&sign_op, "Sign", kWide},
    {&floor_op, "Floor"},
    {&ceil_op, "Ceil"},
    {&round_op, raise_round},
    {&relu_op, raise_relu, kWide},

    {&equal_op, raise_equal, kSignless | Dtypes{DType::boolean}},
    {&less_op, "Less", kWide},
    {&less_equal_op, raise_less_equal, kWide},
    {&where_op, "Where", kSignless | Dtypes{DType::uint8}},
    {&cast_op, raise_cast, Dtypes::all()},

    {&and_op, raise_and, kPlain},
    {&or_op, [](const CoreNode& n) { return logical_or_bitwise<std::bit_or<>>(n, "Or"); }, kPlain},
    {&xor_op, [](const CoreNode& n) { return logical_or_bitwise<std::bit_xor<>>(n, "Xor"); }, kPlain},
    {&invert_op, raise_invert, kPlain},
    {&left_shift_op, [](const CoreNode& n) { return shift_bits(n, n.input(0), "LEFT"); }, kPlain},
    {&right_shift_op, raise_right_shift, kPlain},
};

}  // namespace

Raisings elementwise_raisings() { return kElementwiseRaisings; }

}  // namespace regraft::onnx
