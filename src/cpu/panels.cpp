#include "cpu/panels.h"

#include <algorithm>
#include <cstring>

#include "cpu/movement_strided.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/panels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace regraft::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kTag;
constexpr int64_t kLanes = hn::MaxLanes(kTag);
constexpr int64_t kWidth = 2 * kLanes;
constexpr int64_t kLine = 16;

/// `Rows` rows of one whole panel, summed in registers.
template <int Rows>
HWY_NOINLINE void multiply_tile(int64_t depth, const Matrix& a, const float* b, int64_t b_stride, const Matrix& start,
                                float* c, int64_t c_stride) {
  hn::Vec<decltype(kTag)> sums[Rows][2];
#pragma GCC unroll 6
  for (int row = 0; row < Rows; ++row) {
    sums[row][0] = sums[row][1] = hn::Zero(kTag);
    __builtin_prefetch(c + row * c_stride, 1);
    if (start.data) __builtin_prefetch(start.data + row * start.row_stride);
  }
  const int64_t row_stride = a.row_stride;
  const int64_t column_stride = a.column_stride;
  const float* upper = a.data;
  const float* lower = a.data + (Rows > 3 ? 3 * row_stride : 0);
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; ++k, upper += column_stride, lower += column_stride, b += b_stride) {
    const auto left = hn::LoadU(kTag, b);
    const auto right = hn::LoadU(kTag, b + kLanes);
#pragma GCC unroll 6
    for (int row = 0; row < Rows; ++row) {
      const auto factor = hn::Set(kTag, (row < 3 ? upper : lower)[row % 3 * row_stride]);
      sums[row][0] = hn::MulAdd(factor, left, sums[row][0]);
      sums[row][1] = hn::MulAdd(factor, right, sums[row][1]);
    }
  }
  const float* initial = start.data;
  const int64_t initial_stride = start.row_stride;
#pragma GCC unroll 12
  for (int i = 0; i < 2 * Rows; ++i) {
    auto sum = sums[i / 2][i % 2];
    if (initial) sum = hn::Add(sum, hn::LoadU(kTag, initial + i / 2 * initial_stride + i % 2 * kLanes));
    hn::StoreU(sum, kTag, c + i / 2 * c_stride + i % 2 * kLanes);
  }
}

using Tile = decltype(&multiply_tile<1>);
constexpr Tile kTiles[] = {multiply_tile<1>, multiply_tile<2>, multiply_tile<3>,
                           multiply_tile<4>, multiply_tile<5>, multiply_tile<kStripHeight>};

/// Walks through a Lookahead.
class Fetcher {
 public:
  Fetcher(const Lookahead& region, int64_t calls)
      : region_(region), lines_per_call_((region.rows * ((region.length + kLine - 1) / kLine) + calls - 1) / calls) {}

  HWY_INLINE void fetch_some() {
    for (int64_t line = 0; line < lines_per_call_ && row_ < region_.rows; ++line) {
      __builtin_prefetch(region_.data + row_ * region_.stride + column_, 0, 2);
      if ((column_ += kLine) >= region_.length) {
        column_ = 0;
        ++row_;
      }
    }
  }

 private:
  Lookahead region_;
  int64_t lines_per_call_;
  int64_t row_ = 0;
  int64_t column_ = 0;
};

void multiply(const PanelProduct& product, const Lookahead& next) {
  const auto& [m, n, k, a, b, c, c_stride, start, has_strips] = product;
  const int64_t panels = (n + kWidth - 1) / kWidth;
  Fetcher next_block(next, (m + kStripHeight - 1) / kStripHeight * panels);
  for (int64_t row = 0, rows = 0; row < m; row += rows) {
    // Fewer than four rows cannot hide the latency of their sums, so the last two strips share what is left.
    const int64_t left = m - row;
    rows =
        left > kStripHeight && left < kStripHeight + 4 && !has_strips ? (left + 1) / 2 : std::min(left, kStripHeight);
    const Matrix strip = has_strips ? Matrix{a.data + strips_size(row, k), 1, kStripHeight} : a.from(row, 0);
    Lookahead following;
    if (has_strips) following = {strip.data + strips_size(rows, k), 1, k * kStripHeight};
    if (!has_strips && a.column_stride == 1) following = {a.from(row + rows, 0).data, kStripHeight, k, a.row_stride};
    Fetcher next_strip(next.data && left > rows ? following : Lookahead{}, panels);
    for (int64_t panel = 0; panel < panels; ++panel) {
      next_block.fetch_some();
      next_strip.fetch_some();
      const int64_t column = panel * kWidth;
      const float* columns = b.data + panel * b.panel_stride;
      const Matrix initial = start.from(row, column);
      float* out = c + row * c_stride + column;
      if (column + kWidth <= n) {
        kTiles[rows - 1](k, strip, columns, b.row_stride, initial, out, c_stride);
        continue;
      }
      float whole[kStripHeight][kWidth];
      kTiles[rows - 1](k, strip, columns, b.row_stride, {}, whole[0], kWidth);
      for (int64_t i = 0; i < rows; ++i) {
        for (int64_t j = 0; j < n - column; ++j)
          out[i * c_stride + j] = whole[i][j] + (initial.data ? *initial.from(i, j).data : 0);
      }
    }
  }
}

void pack(Matrix b, int64_t k, int64_t n, float* packed) {
  const int64_t whole = n / kWidth * kWidth;
  if (whole < n) std::fill_n(packed + whole * k, k * kWidth, 0.0F);
  if (b.column_stride != 1) {
    const TileFunction transpose = transposing_tile();
    for (int64_t column = 0; column < n; column += kWidth) {
      transpose(b.from(0, column).data, packed + column * k, {k, 1, kWidth},
                {std::min(kWidth, n - column), b.column_stride, 1});
    }
    return;
  }
  for (int64_t row = 0; row < k; ++row) {
    const float* from = b.from(row, 0).data;
    float* to = packed + row * kWidth;
    for (int64_t column = 0; column < whole; column += kWidth) {
      hn::StoreU(hn::LoadU(kTag, from + column), kTag, to + column * k);
      hn::StoreU(hn::LoadU(kTag, from + column + kLanes), kTag, to + column * k + kLanes);
    }
    if (whole < n) std::copy(from + whole, from + n, to + whole * k);
  }
}

int64_t width() { return kWidth; }

}  // namespace
}  // namespace regraft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace regraft::cpu {
namespace {

HWY_EXPORT(multiply);
HWY_EXPORT(pack);
HWY_EXPORT(width);

}  // namespace

int64_t panel_width() { return HWY_DYNAMIC_DISPATCH(width)(); }

void multiply_panels(const PanelProduct& product, const Lookahead& next) {
  HWY_DYNAMIC_DISPATCH(multiply)(product, next);
}

// A line of padding keeps the strips in different sets of the cache.
int64_t strips_size(int64_t m, int64_t k) { return (m + kStripHeight - 1) / kStripHeight * (k * kStripHeight + 16); }

void pack_strips(Matrix a, int64_t m, int64_t k, float* packed) {
  constexpr int64_t kTogether = 8;
  const int64_t pitch = strips_size(1, k);
  for (int64_t first = 0; first < k; first += kTogether) {
    const int64_t end = std::min(k, first + kTogether);
    float* strip = packed;
    for (int64_t row = 0; row < m; row += kStripHeight, strip += pitch) {
      for (int64_t level = first; level < end; ++level) {
        if (row + kStripHeight <= m) {
          std::memcpy(strip + level * kStripHeight, a.from(row, level).data, sizeof(float) * kStripHeight);
        } else {
          std::copy_n(a.from(row, level).data, m - row, strip + level * kStripHeight);
        }
      }
    }
  }
}

Panels pack_panels(Matrix b, int64_t k, int64_t n, float* packed) {
  HWY_DYNAMIC_DISPATCH(pack)(b, k, n, packed);
  return {packed, panel_width(), k * panel_width()};
}

}  // namespace regraft::cpu
#endif
