#include "backends/cpu/pooling/maxima.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/pooling/maxima.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace regraft::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

template <int64_t kCap>
int64_t find_in_vectors(const float* x, std::span<const int64_t> rows, std::span<const int64_t> columns, int64_t lanes,
                        Maxima& found) {
  const hn::CappedTag<float, kCap> d;
  const hn::RebindToSigned<decltype(d)> words;
  const int64_t count = std::min(lanes, Maxima::kMostLanes) / kCap * kCap;
  for (int64_t lane = 0; lane < count; lane += static_cast<int64_t>(hn::Lanes(d))) {
    auto largest = hn::LoadU(d, x + rows[0] + columns[0] + lane);
    auto best = hn::Set(words, static_cast<int32_t>(rows[0] + columns[0]));
    for (const int64_t row : rows) {
      for (const int64_t column : columns) {
        const auto values = hn::LoadU(d, x + row + column + lane);
        const auto wins = hn::Or(hn::Gt(values, largest), hn::IsNaN(values));
        largest = hn::IfThenElse(wins, values, largest);
        best = hn::IfThenElse(hn::RebindMask(words, wins), hn::Set(words, static_cast<int32_t>(row + column)), best);
      }
    }
    hn::StoreU(largest, d, found.values + lane);
    hn::StoreU(best, words, found.offsets + lane);
  }
  return count;
}

int64_t find(const float* x, std::span<const int64_t> rows, std::span<const int64_t> columns, int64_t lanes,
             Maxima& found) {
  return (lanes >= 16 ? find_in_vectors<16> : find_in_vectors<Maxima::kLeastLanes>)(x, rows, columns, lanes, found);
}

}  // namespace
}  // namespace regraft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace regraft::cpu {

HWY_EXPORT(find);

int64_t find_maxima(const float* x, std::span<const int64_t> rows, std::span<const int64_t> columns, int64_t lanes,
                    Maxima& found) {
  return HWY_DYNAMIC_DISPATCH(find)(x, rows, columns, lanes, found);
}

}  // namespace regraft::cpu
#endif
