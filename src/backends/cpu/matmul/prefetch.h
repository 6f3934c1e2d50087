#pragma once

#include <cstdint>

#include "array/index_math.h"

namespace regraft::cpu {

/// Floats that are used next, in an order that the processor cannot foresee.
struct PrefetchRegion {
  const float* data = nullptr;
  int64_t rows = 0;
  int64_t length = 0;
  int64_t stride = 0;
};

/// Brings a PrefetchRegion into the second-level cache a little at a time, while the arithmetic goes on.
class Prefetcher {
 public:
  Prefetcher(const PrefetchRegion& region, int64_t calls)
      : region_(region), lines_per_call_(divide_up(region.rows * divide_up(region.length, kLine), calls)) {}

  void restart_at(const float* data) {
    region_.data = data;
    row_ = column_ = 0;
  }

  [[gnu::always_inline]] void fetch_some() {
    if (row_ >= region_.rows) return;
    int64_t row = row_;
    int64_t column = column_;
    for (int64_t line = lines_per_call_; line > 0 && row < region_.rows; --line) {
      __builtin_prefetch(region_.data + row * region_.stride + column, 0, 2);
      if ((column += kLine) < region_.length) continue;
      column = 0;
      ++row;
    }
    row_ = row;
    column_ = column;
  }

 private:
  static constexpr int64_t kLine = 16;

  PrefetchRegion region_;
  int64_t lines_per_call_;
  int64_t row_ = 0;
  int64_t column_ = 0;
};

}  // namespace regraft::cpu
