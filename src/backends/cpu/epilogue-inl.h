// Highway includes this once for each instruction set, so the guard toggles.
#if defined(REGRAFT_CPU_EPILOGUE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef REGRAFT_CPU_EPILOGUE_INL_H
#undef REGRAFT_CPU_EPILOGUE_INL_H
#else
#define REGRAFT_CPU_EPILOGUE_INL_H
#endif

#include <hwy/highway.h>

#include "backends/cpu/epilogue.h"

HWY_BEFORE_NAMESPACE();
namespace regraft::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

/// Applies all but the bias to several vectors of results. `for_each(step)` calls `step(vector, its offset)` for each.
/// NaN stays NaN.
template <class D, class ForEach>
HWY_INLINE void apply_epilogue_to_all(D d, const EpilogueArgs& epilogue, const ForEach& for_each) {
  using V = hn::Vec<D>;
  if (const float* addend = epilogue.addend)
    for_each([=](V& results, int64_t at) HWY_ATTR { results = hn::Add(results, hn::LoadU(d, addend + at)); });
  if (epilogue.relu) {
    for_each([d, ceiling = epilogue.ceiling](V& results, int64_t) HWY_ATTR {
      results = hn::IfThenElse(hn::Gt(results, hn::Set(d, ceiling)), hn::Set(d, ceiling), results);
      results = hn::IfThenZeroElse(hn::Lt(results, hn::Zero(d)), results);
    });
  }
  if (const float* mask = epilogue.relu_mask) {
    for_each([=](V& results, int64_t at)
                 HWY_ATTR { results = hn::IfThenZeroElse(hn::Le(hn::LoadU(d, mask + at), hn::Zero(d)), results); });
  }
}

template <class D, class V>
HWY_INLINE V apply_epilogue(D d, V results, const EpilogueArgs& epilogue, int64_t offset) {
  apply_epilogue_to_all(
      d, epilogue, [&](const auto& step) HWY_ATTR __attribute__((always_inline)) { step(results, offset); });
  return results;
}

}  // namespace regraft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
