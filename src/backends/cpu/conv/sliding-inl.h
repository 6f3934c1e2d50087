// Highway includes this once for each instruction set, so the guard toggles.
#if defined(REGRAFT_CPU_SLIDING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef REGRAFT_CPU_SLIDING_INL_H
#undef REGRAFT_CPU_SLIDING_INL_H
#else
#define REGRAFT_CPU_SLIDING_INL_H
#endif

#include <hwy/highway.h>

#include <type_traits>

HWY_BEFORE_NAMESPACE();
namespace regraft::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

/// Keeps g++ from loading a factor again for each of its products.
template <class V>
HWY_INLINE V in_register(V vector) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  asm("" : "+v"(vector.raw));
#endif
  return vector;
}

template <class V>
HWY_INLINE void add_product(V& sum, V left, V right) {
  if constexpr (std::is_integral_v<hn::TFromV<V>>) {
    sum = hn::Add(sum, hn::Mul(left, right));
  } else {
    sum = hn::MulAdd(left, right, sum);
  }
}

/// Adds pixel(i + k) * tap(k) to sums[i], for k from 0 to 2 in that order. Neighbouring windows share each load.
template <int Count, class V, class Pixel, class Tap>
HWY_INLINE void add_sliding(V* sums, const Pixel& pixel, const Tap& tap) {
  const V taps[] = {in_register(tap(0)), in_register(tap(1)), in_register(tap(2))};
#pragma GCC unroll 14
  for (int i = 0; i < Count + 2; ++i) {
    const V value = in_register(pixel(i));
#pragma GCC unroll 3
    for (int k = 0; k < 3; ++k) {
      if (i - k >= 0 && i - k < Count) add_product(sums[i - k], value, taps[k]);
    }
  }
}

}  // namespace regraft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
