// Float32 functions on Highway vectors, right for every argument, NaN and the infinities included.
// Highway includes this once for each instruction set, so the guard toggles.
#if defined(REGRAFT_CPU_VECTOR_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef REGRAFT_CPU_VECTOR_MATH_INL_H
#undef REGRAFT_CPU_VECTOR_MATH_INL_H
#else
#define REGRAFT_CPU_VECTOR_MATH_INL_H
#endif

#include <hwy/highway.h>

#include <hwy/contrib/math/math-inl.h>
#include <limits>

HWY_BEFORE_NAMESPACE();
namespace regraft::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

/// The processors' own maxima disagree about NaN. Here it wins.
template <class V>
HWY_INLINE V larger(V a, V b) {
  return hn::IfThenElse(hn::Or(hn::Lt(a, b), hn::IsNaN(b)), b, a);
}

template <class V>
HWY_INLINE V smaller(V a, V b) {
  return hn::IfThenElse(hn::Or(hn::Lt(b, a), hn::IsNaN(b)), b, a);
}

/// Horner's rule, from the highest power down.
template <class D, class V, size_t N>
HWY_INLINE V polynomial(D d, V x, const float (&coefficients)[N]) {
  V sum = hn::Set(d, coefficients[0]);
  for (size_t i = 1; i < N; ++i) sum = hn::MulAdd(sum, x, hn::Set(d, coefficients[i]));
  return sum;
}

template <class D, class V>
HWY_INLINE V exponential(D d, V x) {
  // Highway's domain ends at 104, by when the result has long overflowed.
  const V bounded = hn::Max(hn::Min(x, hn::Set(d, 104.0F)), hn::Set(d, -105.0F));
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Exp(d, bounded));
}

/// `regular` where x is positive and finite, and otherwise what the logarithm of x is.
template <class D, class V>
HWY_INLINE V with_poles_of_log(D d, V x, V regular) {
  const V at_or_below_zero = hn::IfThenElse(hn::Eq(x, hn::Zero(d)), hn::Set(d, -kInfinity), hn::Set(d, kNaN));
  const V above_zero = hn::IfThenElse(hn::Eq(x, hn::Set(d, kInfinity)), x, regular);
  return hn::IfThenElse(hn::Gt(x, hn::Zero(d)), above_zero, at_or_below_zero);
}

template <class D, class V>
HWY_INLINE V logarithm(D d, V x) {
  return with_poles_of_log(d, x, hn::Log(d, x));
}

template <class D, class V>
HWY_INLINE V logarithm_of_1_plus(D d, V x) {
  // The quotient makes up for the rounding of the sum.
  const V one = hn::Set(d, 1.0F);
  const V sum = hn::Add(x, one);
  const V corrected = hn::Mul(hn::Log(d, sum), hn::Div(x, hn::Sub(sum, one)));
  return with_poles_of_log(d, sum, hn::IfThenElse(hn::Eq(sum, one), x, corrected));
}

template <class D, class V>
HWY_INLINE V logistic(D d, V x) {
  const V one = hn::Set(d, 1.0F);
  const V small = exponential(d, hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfThenElse(hn::Lt(x, hn::Zero(d)), small, one), hn::Add(one, small));
}

template <class D, class V>
HWY_INLINE V hyperbolic_tangent(D d, V x) {
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Tanh(d, x));
}

/// Fitted to a relative error of 2e-7: erf(x) / x below 1, and log(1 - erf(x)) from there to 4.
template <class D, class V>
HWY_INLINE V error_function(D d, V x) {
  constexpr float kNear[] = {7.88249745e-05F, -0.000801885501F, 0.00518931216F, -0.0268543288F,
                             0.112835974F,    -0.37612626F,     1.12837911F};
  constexpr float kFar[] = {0.000167904422F, -0.00277249399F, 0.0211605094F,   -0.101737127F,
                            -0.639672041F,   -1.1261977F,     -0.000554553117F};
  const V one = hn::Set(d, 1.0F);
  const V size = hn::Abs(x);
  const V near = hn::Mul(x, polynomial(d, hn::Mul(x, x), kNear));
  const V far = hn::Sub(one, hn::Exp(d, polynomial(d, hn::Min(size, hn::Set(d, 4.0F)), kFar)));
  return hn::IfThenElse(hn::Ge(size, one), hn::CopySignToAbs(far, x), near);
}

}  // namespace regraft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
