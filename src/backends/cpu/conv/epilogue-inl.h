// Highway includes this once for each instruction set, so the guard toggles.
#if defined(REGRAFT_CPU_FINISH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef REGRAFT_CPU_FINISH_INL_H
#undef REGRAFT_CPU_FINISH_INL_H
#else
#define REGRAFT_CPU_FINISH_INL_H
#endif

#include <hwy/highway.h>

#include "backends/cpu/conv/epilogue.h"

HWY_BEFORE_NAMESPACE();
namespace regraft::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

/// Applies all but the bias to the results that belong at `offset`. NaN stays NaN.
template <class D, class V>
HWY_INLINE V finished(D d, V results, const EpilogueArgs& finish, int64_t offset) {
  const V zero = hn::Zero(d);
  if (finish.addend) results = hn::Add(results, hn::LoadU(d, finish.addend + offset));
  if (finish.relu) results = hn::IfThenZeroElse(hn::Lt(results, zero), results);
  if (finish.gate) results = hn::IfThenZeroElse(hn::Le(hn::LoadU(d, finish.gate + offset), zero), results);
  return results;
}

}  // namespace regraft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
