#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numbers>
#include <span>
#include <type_traits>
#include <utility>

#include "backends/cpu/elementwise/element_loops.h"
#include "ops/chain_rule.h"
#include "ops/elementwise.h"

// Highway compiles the rest of this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/elementwise/vector_loops.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/elementwise/vector_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace regraft::cpu::HWY_NAMESPACE {
namespace {

using namespace ops;

/// The operands at one position of a loop, as vectors.
template <class D>
struct At {
  using T = hn::TFromD<D>;

  D d;
  const void* const* operands;
  int64_t position;

  HWY_INLINE auto operator[](int k) const { return hn::LoadU(d, static_cast<const T*>(operands[k]) + position); }

  HWY_INLINE auto flags(int k) const {
    const hn::Rebind<int32_t, D> words;
    const auto bytes = hn::LoadU(hn::Rebind<uint8_t, D>(), static_cast<const uint8_t*>(operands[k]) + position);
    if constexpr (sizeof(T) == 8) {
      return hn::Gt(hn::PromoteTo(d, hn::PromoteTo(words, bytes)), all(0));
    } else {
      return hn::RebindMask(d, hn::Gt(hn::PromoteTo(words, bytes), hn::Zero(words)));
    }
  }

  HWY_INLINE auto all(double value) const { return hn::Set(d, static_cast<T>(value)); }

  HWY_INLINE auto lies_in(int k, double low, double high) const {
    return hn::And(hn::Ge((*this)[k], all(low)), hn::Le((*this)[k], all(high)));
  }

  /// `fast` where it is valid, and the C library's value in the other lanes.
  template <class Exact = double(double, double)>
  HWY_INLINE auto patch(hn::Vec<D> fast, hn::Mask<D> is_valid, std::type_identity_t<Exact>* exact) const {
    if (HWY_LIKELY(hn::AllTrue(d, is_valid))) return fast;
    T lanes[hn::MaxLanes(D())];
    for (size_t i = 0; i < hn::Lanes(d); ++i) {
      const auto operand = [&](int k) { return static_cast<const T*>(operands[k])[position + i]; };
      if constexpr (std::is_invocable_v<Exact, T>) {
        lanes[i] = static_cast<T>(exact(operand(0)));
      } else {
        lanes[i] = static_cast<T>(exact(operand(0), operand(1)));
      }
    }
    return hn::IfThenElse(is_valid, fast, hn::LoadU(d, lanes));
  }

  HWY_INLINE auto within(double low, double high, hn::Vec<D> fast, double (*exact)(double)) const {
    return patch<double(double)>(fast, lies_in(0, low, high), exact);
  }
};

template <class D>
HWY_INLINE void store(D d, hn::Vec<D> values, void* result, int64_t position) {
  hn::StoreU(values, d, static_cast<hn::TFromD<D>*>(result) + position);
}

template <class D>
HWY_INLINE void store(D d, hn::Mask<D> flags, void* result, int64_t position) {
  const hn::Rebind<int32_t, D> words;
  const hn::Rebind<uint8_t, D> bytes;
  hn::Vec<decltype(words)> ones;
  if constexpr (sizeof(hn::TFromD<D>) == 8) {
    ones = hn::DemoteTo(words, hn::IfThenElseZero(flags, hn::Set(d, 1)));
  } else {
    ones = hn::IfThenElseZero(hn::RebindMask(words, flags), hn::Set(words, 1));
  }
  hn::StoreU(hn::DemoteTo(bytes, ones), bytes, static_cast<uint8_t*>(result) + position);
}

template <class T, int Arity, class Function>
void apply(void* result, const void* const* operands, int64_t count) {
  // A copy that no store can alias, so the pointers stay in registers.
  const void* own[Arity];
  for (int k = 0; k < Arity; ++k) own[k] = operands[k];
  const hn::ScalableTag<T> wide;
  const hn::CappedTag<T, 1> single;
  const auto lanes = static_cast<int64_t>(hn::Lanes(wide));
  int64_t i = 0;
#pragma GCC unroll 2
  for (; i + lanes <= count; i += lanes) store(wide, Function{}(At<decltype(wide)>{wide, own, i}), result, i);
  for (; i < count; ++i) store(single, Function{}(At<decltype(single)>{single, own, i}), result, i);
}

template <class D, int Arity, class Function>
HWY_NOINLINE void apply_to_vectors(void* result, const void* const* operands, int64_t count) {
  const void* own[Arity];
  for (int k = 0; k < Arity; ++k) own[k] = operands[k];
  for (int64_t i = 0; i < count; i += hn::Lanes(D())) store(D(), Function{}(At<D>{D(), own, i}), result, i);
}

/// For a long formula, which then takes the last elements as one more vector.
template <class D, int Arity, class Function>
void apply_padded(void* result, const void* const* operands, int64_t count) {
  using T = hn::TFromD<D>;
  constexpr auto kLanes = static_cast<int64_t>(hn::MaxLanes(D()));
  const int64_t whole = count / kLanes * kLanes;
  apply_to_vectors<D, Arity, Function>(result, operands, whole);
  if (whole == count) return;
  T padded[Arity][kLanes];
  const void* rest[Arity];
  for (int k = 0; k < Arity; ++k) {
    for (int64_t i = 0; i < kLanes; ++i)
      padded[k][i] = static_cast<const T*>(operands[k])[std::min(whole + i, count - 1)];
    rest[k] = padded[k];
  }
  apply_to_vectors<D, Arity, Function>(padded[0], rest, kLanes);
  std::copy_n(padded[0], count - whole, static_cast<T*>(result) + whole);
}

template <class T, int Side, class Function>
void apply_by_row(void* result, const void* const* operands, int64_t rows, int64_t columns) {
  const T* const singles = static_cast<const T*>(operands[Side]);
  const T* from = static_cast<const T*>(operands[1 - Side]);
  T* to = static_cast<T*>(result);
  const auto each_row = [&]<class D>(D d) HWY_ATTR {
    const auto lanes = static_cast<int64_t>(hn::Lanes(d));
    for (int64_t row = 0; row < rows; ++row, from += columns, to += columns) {
      hn::Vec<D> pair[2];
      pair[Side] = hn::Set(d, singles[row]);
      const auto at = [&](int64_t i) HWY_ATTR {
        pair[1 - Side] = hn::LoadU(d, from + i);
        return Function{}(pair);
      };
      // The last vector overlaps the one before, which may write over its operand.
      const auto last = at(columns - lanes);
      for (int64_t i = 0; i < columns - lanes; i += lanes) hn::StoreU(at(i), d, to + i);
      hn::StoreU(last, d, to + columns - lanes);
    }
  };
  const hn::ScalableTag<T> wide;
  columns >= static_cast<int64_t>(hn::Lanes(wide)) ? each_row(wide) : each_row(hn::CappedTag<T, 1>());
}

template <class T, int Arity, class Function>
ElementLoop loop(Function /*function*/) {
  return apply<T, Arity, Function>;
}

/// Its vectors have as many lanes as those of `Widest`.
template <class T, int Arity = 1, class Widest = T, class Function>
ElementLoop padded_loop(Function /*function*/) {
  return apply_padded<hn::Rebind<T, hn::ScalableTag<Widest>>, Arity, Function>;
}

template <class V>
HWY_INLINE V sign_of(V x, V one) {
  return hn::IfThenElse(hn::Gt(hn::Abs(x), hn::Sub(one, one)), hn::CopySignToAbs(one, x), x);
}

template <class V>
HWY_INLINE V unless_zero(V test, V value) {
  return hn::IfThenZeroElse(hn::Eq(test, hn::Zero(hn::DFromV<V>())), value);
}

/// x (1 + odd) / 2
template <class D>
HWY_INLINE hn::Vec<D> gated(const At<D>& x, hn::Vec<D> odd) {
  return hn::Mul(x[0], hn::MulAdd(odd, x.all(0.5), x.all(0.5)));
}

using LoopEntry = std::pair<const OpDef*, ElementLoop>;

ElementLoop look_up(std::span<const LoopEntry> table, const OpDef* op) {
  const auto found = std::ranges::find(table, op, &LoopEntry::first);
  return found == table.end() ? nullptr : found->second;
}

/// Gives `make(formula)` for the ops that shift and scale, and null for the others.
template <class Loop, class Make>
Loop arithmetic_loop(const OpDef* op, Make make) {
  if (op == &add_op) return make([](auto x) HWY_ATTR { return hn::Add(x[0], x[1]); });
  if (op == &subtract_op) return make([](auto x) HWY_ATTR { return hn::Sub(x[0], x[1]); });
  if (op == &multiply_op) return make([](auto x) HWY_ATTR { return hn::Mul(x[0], x[1]); });
  if (op == &scale_gradient_op) return make([](auto x) HWY_ATTR { return unless_zero(x[0], hn::Mul(x[0], x[1])); });
  if (op != &strong_multiply_op) return nullptr;
  return make([](auto x) HWY_ATTR { return unless_zero(x[0], unless_zero(x[1], hn::Mul(x[0], x[1]))); });
}

template <class T>
ElementLoop cheap_loop(const OpDef* op) {
  if (const auto found = arithmetic_loop<ElementLoop>(op, [](auto formula) { return loop<T, 2>(formula); }))
    return found;
  static const LoopEntry table[] = {
      {&maximum_op, loop<T, 2>([](auto x) HWY_ATTR { return larger(x[0], x[1]); })},
      {&minimum_op, loop<T, 2>([](auto x) HWY_ATTR { return smaller(x[0], x[1]); })},
      {&clip_op, loop<T, 3>([](auto x) HWY_ATTR { return smaller(larger(x[0], x[1]), x[2]); })},
      {&negative_op, loop<T, 1>([](auto x) HWY_ATTR { return hn::Neg(x[0]); })},
      {&abs_op, loop<T, 1>([](auto x) HWY_ATTR { return hn::Abs(x[0]); })},
      {&relu_op, loop<T, 1>([](auto x) HWY_ATTR { return hn::IfThenZeroElse(hn::Lt(x[0], x.all(0)), x[0]); })},
      {&equal_op, loop<T, 2>([](auto x) HWY_ATTR { return hn::Eq(x[0], x[1]); })},
      {&less_op, loop<T, 2>([](auto x) HWY_ATTR { return hn::Lt(x[0], x[1]); })},
      {&less_equal_op, loop<T, 2>([](auto x) HWY_ATTR { return hn::Le(x[0], x[1]); })},
      {&where_op, loop<T, 3>([](auto x) HWY_ATTR { return hn::IfThenElse(x.flags(0), x[1], x[2]); })},
      {&select_less_op, loop<T, 4>([](auto x) HWY_ATTR { return hn::IfThenElse(hn::Lt(x[0], x[1]), x[2], x[3]); })},
      {&select_less_equal_op,
       loop<T, 4>([](auto x) HWY_ATTR { return hn::IfThenElse(hn::Le(x[0], x[1]), x[2], x[3]); })},
  };
  return look_up(table, op);
}

/// Highway's own functions hold only within a range, and are worth having only with real vectors.
template <class T>
ElementLoop costly_loop(const OpDef* op) {
  [[maybe_unused]] static constexpr double kMax = std::numeric_limits<T>::max();
  [[maybe_unused]] static constexpr double kBelowOne = 1 - std::numeric_limits<T>::epsilon();
  [[maybe_unused]] static constexpr double kLargestAngle = 39000;
  [[maybe_unused]] static constexpr double kLargestExponent = sizeof(T) == 8 ? 700 : 87;
  static const LoopEntry table[] = {
    {&divide_op, loop<T, 2>([](auto x) HWY_ATTR { return hn::Div(x[0], x[1]); })},
    {&divide_gradient_op, loop<T, 2>([](auto x) HWY_ATTR { return unless_zero(x[0], hn::Div(x[0], x[1])); })},
    {&sign_op, loop<T, 1>([](auto x) HWY_ATTR { return sign_of(x[0], x.all(1)); })},
    {&sqrt_op, loop<T, 1>([](auto x) HWY_ATTR { return hn::Sqrt(x[0]); })},
#if HWY_NATIVE_FMA
    {&floor_op, loop<T, 1>([](auto x) HWY_ATTR { return hn::Floor(x[0]); })},
    {&ceil_op, loop<T, 1>([](auto x) HWY_ATTR { return hn::Ceil(x[0]); })},
    {&round_op, loop<T, 1>([](auto x) HWY_ATTR { return hn::Round(x[0]); })},
    {&sin_op, padded_loop<T>(
                  [](auto x) HWY_ATTR { return x.within(-kLargestAngle, kLargestAngle, hn::Sin(x.d, x[0]), ::sin); })},
    {&cos_op, padded_loop<T>(
                  [](auto x) HWY_ATTR { return x.within(-kLargestAngle, kLargestAngle, hn::Cos(x.d, x[0]), ::cos); })},
    {&tan_op, padded_loop<T>([](auto x) HWY_ATTR {
       return x.within(-kLargestAngle, kLargestAngle, hn::Div(hn::Sin(x.d, x[0]), hn::Cos(x.d, x[0])), ::tan);
     })},
    {&arcsin_op, padded_loop<T>([](auto x) HWY_ATTR { return x.within(-1, 1, hn::Asin(x.d, x[0]), ::asin); })},
    {&arccos_op, padded_loop<T>([](auto x) HWY_ATTR { return x.within(-1, 1, hn::Acos(x.d, x[0]), ::acos); })},
    {&arctan_op, padded_loop<T>([](auto x) HWY_ATTR { return x.within(-kMax, kMax, hn::Atan(x.d, x[0]), ::atan); })},
    {&arcsinh_op, padded_loop<T>([](auto x) HWY_ATTR { return x.within(-kMax, kMax, hn::Asinh(x.d, x[0]), ::asinh); })},
    {&arccosh_op, padded_loop<T>([](auto x) HWY_ATTR { return x.within(1, kMax, hn::Acosh(x.d, x[0]), ::acosh); })},
    {&arctanh_op,
     padded_loop<T>([](auto x) HWY_ATTR { return x.within(-kBelowOne, kBelowOne, hn::Atanh(x.d, x[0]), ::atanh); })},
    {&expm1_op, padded_loop<T>([](auto x) HWY_ATTR {
       return x.within(-kLargestExponent, kLargestExponent, hn::Expm1(x.d, x[0]), ::expm1);
     })},
    {&sinh_op, padded_loop<T>([](auto x) HWY_ATTR {
       return x.within(-kLargestExponent, kLargestExponent, hn::Sinh(x.d, x[0]), ::sinh);
     })},
    {&cosh_op, padded_loop<T>([](auto x) HWY_ATTR {
       const auto power = hn::Exp(x.d, hn::Abs(x[0]));
       return x.within(-kLargestExponent, kLargestExponent, hn::MulAdd(power, x.all(0.5), hn::Div(x.all(0.5), power)),
                       ::cosh);
     })},
    {&arctan2_op, padded_loop<T, 2>([](auto x) HWY_ATTR {
       const auto slope = hn::Div(x[0], x[1]);
       const auto angle = hn::Atan(x.d, slope);
       const auto turned = hn::Add(angle, hn::CopySignToAbs(x.all(std::numbers::pi), x[0]));
       return x.patch(hn::IfThenElse(hn::Lt(x[1], x.all(0)), turned, angle), hn::IsFinite(slope), ::atan2);
     })},
#endif
  };
  return look_up(table, op);
}

ElementLoop float_loop(const OpDef* op) {
  static const LoopEntry table[] = {
    {&exp_op, padded_loop<float>([](auto x) HWY_ATTR { return exponential(x.d, x[0]); })},
    {&log_op, padded_loop<float>([](auto x) HWY_ATTR { return logarithm(x.d, x[0]); })},
    {&log1p_op, padded_loop<float>([](auto x) HWY_ATTR { return logarithm_of_1_plus(x.d, x[0]); })},
    {&sigmoid_op, padded_loop<float>([](auto x) HWY_ATTR { return logistic(x.d, x[0]); })},
    {&tanh_op, padded_loop<float>([](auto x) HWY_ATTR { return hyperbolic_tangent(x.d, x[0]); })},
    {&erf_op, padded_loop<float>([](auto x) HWY_ATTR { return error_function(x.d, x[0]); })},
    {&erfc_op, padded_loop<float>([](auto x) HWY_ATTR { return complementary_error_function(x.d, x[0]); })},
    {&silu_op, padded_loop<float>([](auto x) HWY_ATTR { return hn::Mul(x[0], logistic(x.d, x[0])); })},
    {&hard_swish_op, loop<float, 1>([](auto x) HWY_ATTR {
       return hn::Mul(x[0], hn::Min(hn::Max(hn::MulAdd(x[0], x.all(1.0 / 6), x.all(0.5)), x.all(0)), x.all(1)));
     })},
    {&requantize_op, padded_loop<float, 4>([](auto x) HWY_ATTR {
       const auto level = hn::Add(hn::Round(hn::Div(x[0], x[1])), x[2]);
       const auto bounded = hn::Min(hn::Max(level, x[3]), hn::Add(x[3], x.all(255)));
       return hn::Mul(hn::Sub(hn::IfThenZeroElse(hn::IsNaN(level), bounded), x[2]), x[1]);
     })},
    {&gelu_erf_op, padded_loop<float>([](auto x) HWY_ATTR {
       return gated(x, error_function(x.d, hn::Mul(x[0], x.all(1 / std::numbers::sqrt2))));
     })},
    {&gelu_tanh_op, padded_loop<float>([](auto x) HWY_ATTR {
       constexpr double kSlope = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
       const auto slope = hn::MulAdd(hn::Mul(x[0], x[0]), x.all(kSlope * 0.044715), x.all(kSlope));
       return gated(x, hyperbolic_tangent(x.d, hn::Mul(x[0], slope)));
     })},
#if HWY_NATIVE_FMA
    // In float64, so that a power which float32 can hold is exact.
    {&power_op, padded_loop<float, 2, double>([](auto x) HWY_ATTR {
       const hn::Rebind<double, decltype(x.d)> wide;
       const auto exponent = hn::Mul(logarithm(wide, hn::PromoteTo(wide, x[0])), hn::PromoteTo(wide, x[1]));
       const auto power = hn::DemoteTo(x.d, hn::Exp(wide, hn::Min(exponent, hn::Set(wide, 100))));
       const auto is_plain = hn::And(x.lies_in(0, FLT_TRUE_MIN, FLT_MAX), hn::IsFinite(x[1]));
       const auto is_plus_zero = hn::Eq(hn::Div(x.all(1), x[0]), x.all(kInfinity));
       return x.patch(power, hn::Or(is_plain, hn::And(is_plus_zero, hn::Gt(x[1], x.all(0)))), ::pow);
     })},
#endif
  };
  return look_up(table, op);
}

ElementLoop double_loop([[maybe_unused]] const OpDef* op) {
#if !HWY_NATIVE_FMA
  return nullptr;
#else
  static const LoopEntry table[] = {
      {&exp_op,
       padded_loop<double>([](auto x) HWY_ATTR { return x.within(-kInfinity, 700, hn::Exp(x.d, x[0]), ::exp); })},
      {&log_op, padded_loop<double>([](auto x) HWY_ATTR { return logarithm(x.d, x[0]); })},
      {&log1p_op, padded_loop<double>([](auto x) HWY_ATTR { return logarithm_of_1_plus(x.d, x[0]); })},
      {&tanh_op,
       padded_loop<double>([](auto x) HWY_ATTR { return x.within(-DBL_MAX, DBL_MAX, hn::Tanh(x.d, x[0]), ::tanh); })},
      {&sigmoid_op, padded_loop<double>([](auto x) HWY_ATTR {
         const auto small = hn::Exp(x.d, hn::Neg(hn::Abs(x[0])));
         const auto value = hn::Div(hn::IfThenElse(hn::Lt(x[0], x.all(0)), small, x.all(1)), hn::Add(x.all(1), small));
         return hn::IfThenElse(hn::IsNaN(x[0]), x[0], value);
       })},
      {&erf_op, padded_loop<double>([](auto x) HWY_ATTR { return error_function_of_doubles<false>(x.d, x[0]); })},
      {&erfc_op, padded_loop<double>([](auto x) HWY_ATTR {
         return x.within(-kInfinity, kEndOfErfc, error_function_of_doubles<true>(x.d, x[0]), ::erfc);
       })},
      {&power_op, padded_loop<double, 2>([](auto x) HWY_ATTR {
         const auto [log, lost] = long_logarithm(x.d, x[0]);
         const auto high = hn::Mul(log, x[1]);
         const auto power = long_exponential(x.d, high, hn::MulAdd(lost, x[1], hn::MulSub(log, x[1], high)));
         // A larger exponent would show the logarithm's error.
         const auto is_plain = hn::And(x.lies_in(0, DBL_MIN, DBL_MAX), x.lies_in(1, -24, 24));
         return x.patch(power, hn::And(is_plain, hn::Lt(hn::Abs(high), x.all(700))), ::pow);
       })},
  };
  return look_up(table, op);
#endif
}

ElementLoop find_cheap_loop(const OpDef* op) { return cheap_loop<float>(op); }

template <class T>
ElementLoop find_loop_for(const OpDef* op) {
  for (const auto find : {cheap_loop<T>, costly_loop<T>, sizeof(T) == 8 ? double_loop : float_loop}) {
    if (const ElementLoop found = find(op)) return found;
  }
  return nullptr;
}

template <class T>
RowLoop row_loop_for(const OpDef* op, size_t side) {
  return arithmetic_loop<RowLoop>(op, [side]<class Formula>(Formula) {
    return side == 0 ? apply_by_row<T, 0, Formula> : apply_by_row<T, 1, Formula>;
  });
}

RowLoop find_row_loop(const OpDef* op, DType dtype, size_t side) {
  if (dtype == DType::float64) return row_loop_for<double>(op, side);
  return dtype == DType::float32 ? row_loop_for<float>(op, side) : nullptr;
}

ElementLoop find_loop(const OpDef* op, DType dtype) {
  if (dtype == DType::float64) return find_loop_for<double>(op);
  return dtype == DType::float32 ? find_loop_for<float>(op) : nullptr;
}

}  // namespace
}  // namespace regraft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace regraft::cpu {
namespace {

HWY_EXPORT(find_loop);
HWY_EXPORT(find_row_loop);
HWY_EXPORT(find_cheap_loop);

Types like_first_operand(const InferArgs& op) { return {ops::broadcast_type(op, op.input(0).dtype)}; }

}  // namespace

constinit const OpDef select_less_op{.name = "select_less", .kind = OpKind::elementwise, .infer = like_first_operand};
constinit const OpDef select_less_equal_op{
    .name = "select_less_equal", .kind = OpKind::elementwise, .infer = like_first_operand};
constinit const OpDef silu_op{.name = "silu", .kind = OpKind::elementwise, .infer = like_first_operand};
constinit const OpDef hard_swish_op{.name = "hard_swish", .kind = OpKind::elementwise, .infer = like_first_operand};
constinit const OpDef gelu_erf_op{.name = "gelu_erf", .kind = OpKind::elementwise, .infer = like_first_operand};
constinit const OpDef gelu_tanh_op{.name = "gelu_tanh", .kind = OpKind::elementwise, .infer = like_first_operand};
constinit const OpDef requantize_op{.name = "requantize", .kind = OpKind::elementwise, .infer = like_first_operand};

ElementLoop vector_loop(const OpDef& op, DType dtype) { return HWY_DYNAMIC_DISPATCH(find_loop)(&op, dtype); }
RowLoop row_loop(const OpDef& op, DType dtype, size_t side) {
  return HWY_DYNAMIC_DISPATCH(find_row_loop)(&op, dtype, side);
}
bool is_cheap(const OpDef& op) { return HWY_DYNAMIC_DISPATCH(find_cheap_loop)(&op) != nullptr; }

}  // namespace regraft::cpu
#endif
