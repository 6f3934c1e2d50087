// Arithmetic, logic and casts.
#include <limits>

#include "array/narrow_dtypes.h"
#include "formats/onnx/lower/table.h"
#include "nn/all.h"
#include "nn/bitcast.h"
#include "passes/patterns.h"

namespace regraft::onnx {
namespace {

using namespace ops;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// Before opset 7, the second operand may be aligned with an axis of the first, and not with its end.
Tensor second_operand(const OnnxNode& n) {
  const Tensor b = n.input(1);
  if (n.opset() >= 7) return b;
  const std::optional<int64_t> axis = n.optional_integer("axis");
  if (!n.flag("broadcast") || !axis) return b;
  const int rank = n.input(0).rank();
  return expand_dims(b, axis_range(b.rank(), rank - wrap_axis(*axis, rank)));
}

template <Tensor (*Function)(const Operand&, const Operand&)>
Tensor binary(const OnnxNode& n) {
  return Function(n.input(0), second_operand(n));
}

template <Tensor (*Function)(const Operand&, const Operand&)>
Tensor variadic(const OnnxNode& n) {
  Tensor result = n.input(0);
  for (const Tensor next : n.inputs_from(1, 0)) result = Function(result, next);
  return result;
}

/// The result has the dtype of the base, whatever that of the exponent.
Tensor lower_pow(const OnnxNode& n) {
  const Tensor base = n.input(0);
  const Tensor exponent = second_operand(n);
  const DType dtype = base.dtype();
  const Array& known = exponent->known();
  const bool fits = exponent.dtype() == dtype || (known && known.cast(dtype).to_doubles() == known.to_doubles());
  if (fits) return power(base, as(exponent, dtype));
  const DType wide = is_float(dtype) || is_float(exponent.dtype()) ? DType::float64 : DType::int64;
  return as(power(as(base, wide), as(exponent, wide)), dtype);
}

Tensor clip_between(Tensor x, Tensor low, Tensor high) {
  // The ReLU6 of every framework is exported as this, and its input is often exactly 0.
  if (low && high && number_in(low) == 0 && number_in(high) == 6) return relu6(x);
  // Unlike `maximum` and `minimum`, `clip` gives x the whole gradient on a bound.
  if (const DType dtype = x.dtype(); is_float(dtype))
    return clip(x, low ? Operand(low) : lowest_value(dtype), high ? Operand(high) : highest_value(dtype));
  if (low) x = maximum(x, low);
  return high ? minimum(x, high) : x;
}

Tensor clip_v1(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const auto bound = [&](const char* name) {
    return n.has(name) ? to_tensor(n.graph(), n.attr<double>(name), x.dtype()) : Tensor();
  };
  return clip_between(x, bound("min"), bound("max"));
}

Tensor clip_v11(const OnnxNode& n) {
  const auto bound = [&](size_t position) {
    return n.optional_input(position) ? to_scalar(n.input(position)) : Tensor();
  };
  return clip_between(n.input(0), bound(1), bound(2));
}

Tensor bit_shift(const OnnxNode& n) {
  n.attr<std::string>("direction");  // It has no default.
  const bool left = n.choice<bool>("direction", {{"LEFT", true}, {"RIGHT", false}});
  return left ? left_shift(n.input(0), n.input(1)) : right_shift(n.input(0), n.input(1));
}

/// Only between integers and booleans, which a cast wraps around.
Tensor bit_cast(const OnnxNode& n) {
  const Tensor x = n.input(0);
  const DType dtype = n.dtype("to");
  if (bit_width(x.dtype()) != bit_width(dtype)) fail("{} and {} differ in width", x.dtype(), dtype);
  const auto is_whole = [](DType type) {
    return is_integer(type) || is_storage_integer(type) || type == DType::boolean;
  };
  return is_whole(x.dtype()) && is_whole(dtype) ? cast(x, dtype) : bitcast(x, dtype);
}

Tensor is_inf(const OnnxNode& n) {
  const Tensor x = to_float(n.input(0));
  return (equal(x, kInfinity) & n.flag("detect_positive", true)) |
         (equal(x, -kInfinity) & n.flag("detect_negative", true));
}

/// A power of two that is not negative. Casting picks the nearest.
Tensor cast_to_exponent(Tensor x, int direction, bool saturate) {
  constexpr DType kExponent = DType::float8_e8m0fnu;
  x = abs(as(x, DType::float64));
  if (saturate) x = clip(x, limits_of(kExponent).lowest, limits_of(kExponent).highest);
  const Tensor nearest = cast(cast(x, kExponent), DType::float64);
  if (direction == 0) return cast(x, kExponent);
  const Tensor missed = direction > 0 ? nearest < x : nearest > x;
  return cast(where(missed, nearest * (direction > 0 ? 2 : 0.5), nearest), kExponent);
}

Tensor cast_to(const OnnxNode& n, DType dtype) {
  const Tensor x = n.input(0);
  const bool saturate = n.flag("saturate", true);
  const int direction = n.choice<int>("round_mode", {{"up", 1}, {"down", -1}, {"nearest", 0}});
  if (x.dtype() == dtype) return x;
  if (!is_storage(dtype)) return cast_with_surrogate(x, dtype);
  if (dtype == DType::float8_e8m0fnu) return cast_to_exponent(x, direction, saturate);
  const auto [lowest, highest] = limits_of(dtype);
  if (is_storage_integer(dtype)) {
    // The standard leaves a float that is out of range undefined. Its reference implementation gives 0.
    return cast(is_float(x.dtype()) ? where((x > lowest - 1) & (x < highest + 1), x, 0) : x, dtype);
  }
  return cast(saturate ? clip(widened(x), lowest, highest) : x, dtype);
}

constexpr Lowering kElementwiseOps[] = {
    {"Add", 1, binary<add>},
    {"Sub", 1, binary<subtract>},
    {"Mul", 1, binary<multiply>},
    {"Div", 1, binary<truncate_divide>},
    {"Pow", 1, lower_pow},
    {"Mod", 10, [](const OnnxNode& n) { return n.flag("fmod") ? binary<fmod>(n) : binary<mod>(n); }},
    {"Max", 1, variadic<maximum>},
    {"Min", 1, variadic<minimum>},
    {"Sum", 1, variadic<add>},
    {"Mean", 1, [](const OnnxNode& n) { return variadic<add>(n) / n.inputs_from(0).size(); }},
    {"Clip", 1, clip_v1},
    {"Clip", 11, clip_v11},

    {"Neg", 1, unary<negative>},
    {"Abs", 1, unary<abs>},
    {"Sign", 9, unary<sign>},
    {"Floor", 1, unary<floor>},
    {"Ceil", 1, unary<ceil>},
    {"Round", 11, unary<round>},
    {"Reciprocal", 1, [](const OnnxNode& n) { return 1 / n.input(0); }},
    {"Sqrt", 1, unary<sqrt>},
    {"Exp", 1, unary<exp>},
    {"Expm1", 29, unary<expm1>},
    {"Log", 1, unary<log>},
    {"Log1p", 29, unary<log1p>},
    {"Erf", 9, [](const OnnxNode& n) { return as(erf(n.input(0)), n.input(0).dtype()); }},
    {"Sin", 7, unary<sin>},
    {"Cos", 7, unary<cos>},
    {"Tan", 7, unary<tan>},
    {"Asin", 7, unary<arcsin>},
    {"Acos", 7, unary<arccos>},
    {"Atan", 7, unary<arctan>},
    {"Sinh", 9, unary<sinh>},
    {"Cosh", 9, unary<cosh>},
    {"Tanh", 1, unary<tanh>},
    {"Asinh", 9, unary<arcsinh>},
    {"Acosh", 9, unary<arccosh>},
    {"Atanh", 9, unary<arctanh>},

    {"Equal", 1, binary<equal>, kNoInputs},
    {"Less", 1, binary<less>, kNoInputs},
    {"Greater", 1, binary<greater>, kNoInputs},
    {"LessOrEqual", 12, binary<less_equal>, kNoInputs},
    {"GreaterOrEqual", 12, binary<greater_equal>, kNoInputs},
    {"IsNaN", 9, [](const OnnxNode& n) { return isnan(to_float(n.input(0))); }, kNoInputs},
    {"IsInf", 10, is_inf, kNoInputs},
    {"Where", 9, [](const OnnxNode& n) { return where(n.input(0), n.input(1), n.input(2)); }, {1, 2}},

    {"And", 1, binary<bitwise_and>, kNoInputs},
    {"Or", 1, binary<bitwise_or>, kNoInputs},
    {"Xor", 1, binary<bitwise_xor>, kNoInputs},
    {"Not", 1, unary<invert>, kNoInputs},
    {"BitwiseAnd", 18, binary<bitwise_and>, kNoInputs},
    {"BitwiseOr", 18, binary<bitwise_or>, kNoInputs},
    {"BitwiseXor", 18, binary<bitwise_xor>, kNoInputs},
    {"BitwiseNot", 18, unary<invert>, kNoInputs},
    {"BitShift", 11, bit_shift, kNoInputs},

    {"Cast", 1, [](const OnnxNode& n) { return cast_to(n, n.dtype("to")); }},
    {"BitCast", 26, bit_cast, kNoInputs},
    {"CastLike", 15, [](const OnnxNode& n) { return cast_to(n, n.input(1).dtype()); }, {0}},
};

}  // namespace

Lowerings elementwise_lowerings() { return kElementwiseOps; }

}  // namespace regraft::onnx
