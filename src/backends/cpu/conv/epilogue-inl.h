// Highway includes this once for each instruction set, so the guard toggles.
#if defined(REGRAFT_CPU_EPILOGUE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef REGRAFT_CPU_EPILOGUE_INL_H
#undef REGRAFT_CPU_EPILOGUE_INL_H
#else
#define REGRAFT_CPU_EPILOGUE_INL_H
#endif

#include <hwy/highway.h>

#include "backends/cpu/conv/epilogue.h"

HWY_BEFORE_NAMESPACE();
namespace regraft::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

/// Applies all but the bias to the results that belong at `offset`. NaN stays NaN.
template <class D, class V>
HWY_INLINE V apply_epilogue(D d, V results, const EpilogueArgs& epilogue, int64_t offset) {
  const V zero = hn::Zero(d);
  if (epilogue.addend) results = hn::Add(results, hn::LoadU(d, epilogue.addend + offset));
  if (epilogue.relu) results = hn::IfThenZeroElse(hn::Lt(results, zero), results);
  if (epilogue.relu_mask)
    results = hn::IfThenZeroElse(hn::Le(hn::LoadU(d, epilogue.relu_mask + offset), zero), results);
  return results;
}

}  // namespace regraft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
