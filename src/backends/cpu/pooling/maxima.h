#pragma once

#include <cstdint>
#include <span>

namespace regraft::cpu {

/// The first maximum of one pooling window in each of some neighbouring lanes. NaN wins.
struct Maxima {
  static constexpr int64_t kLeastLanes = 8;
  static constexpr int64_t kMostLanes = 128;

  float values[kMostLanes];
  int32_t offsets[kMostLanes];
};

/// The cells of the window lie at each of `rows` plus each of `columns`. Returns how many of the `lanes` it has done.
int64_t find_maxima(const float* x, std::span<const int64_t> rows, std::span<const int64_t> columns, int64_t lanes,
                    Maxima& found);

}  // namespace regraft::cpu
