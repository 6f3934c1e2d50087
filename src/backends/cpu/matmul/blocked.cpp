#include "backends/cpu/matmul/blocked.h"

#include <algorithm>
#include <limits>
#include <tuple>

#include "array/index_math.h"
#include "backends/cpu/parallel.h"

namespace regraft::cpu {
namespace {

/// A strip of a, this deep, stays in the first-level cache.
constexpr int64_t kDepth = 384;
/// A block of b stays in the second-level cache, beside the next one as it arrives.
constexpr int64_t kBlockFloats = 48 * 1024;
/// So few rows of a stay in the cache while all of b passes.
constexpr int64_t kFewRows = 48;
/// The rows of a transposed a that are copied at a time.
constexpr int64_t kCopiedRows = 1536;

/// The size of `parts` equal parts, in whole units.
int64_t part_size(int64_t size, int64_t parts, int64_t unit) { return round_up(divide_up(size, parts), unit); }

PrefetchRegion block_of(Matrix matrix, int64_t rows, int64_t columns) {
  return matrix.column_stride == 1 ? PrefetchRegion{matrix.data, rows, columns, matrix.row_stride}
                                   : PrefetchRegion{matrix.data, columns, rows, matrix.column_stride};
}

}  // namespace

int64_t MatmulShape::depth_of_round(int64_t block) const {
  return block * std::min(items_per_round((m + 4) * n * block / 8), divide_up(k, block));
}

BlockedMatmul::BlockedMatmul(const MatmulShape& shape, bool is_packed, int threads)
    : shape_(shape), is_packed_(is_packed) {
  const auto [m, n, k, transpose_a, transpose_b] = shape;
  const int64_t width = panel_width();
  is_direct_ = !is_packed && !transpose_b && n % width == 0 && (m <= 2 * kMR || n * k <= 8192);

  // Threads that share rows each read those of a, and threads that share columns each pack those of b. Other kernels
  // give each thread whole rows, so cutting rows also moves a and c between the cores. Times are for each unit of k.
  int64_t least_time = std::numeric_limits<int64_t>::max();
  for (int64_t parts = 1; parts <= threads; ++parts) {
    const int64_t rows = std::min(m, part_size(m, parts, 2));
    const int64_t columns = part_size(n, threads / parts, width);
    const int64_t reading = rows * (transpose_a ? 12 : 3) + columns * (is_packed || is_direct_ ? 3 : 12);
    const int64_t moving = columns < n ? 8 * (rows + rows * columns / k) : 0;
    const int64_t time = rows * columns + reading + moving;
    if (time >= least_time) continue;
    least_time = time;
    part_rows_ = rows;
    part_columns_ = columns;
  }
  row_parts_ = divide_up(m, part_rows_);
  column_parts_ = divide_up(n, part_columns_);

  depth_ = divide_up(k, divide_up(k, kDepth));
  round_ = shape.depth_of_round(depth_);
  const int64_t blocks = divide_up(part_columns_ * depth_, kBlockFloats);
  is_streamed_ = is_packed && part_rows_ <= kFewRows;
  columns_ = is_streamed_ ? width : part_size(part_columns_, blocks, width);
  rows_ = transpose_a ? part_size(part_rows_, divide_up(part_rows_, kCopiedRows), kMR) : part_rows_;
  scratch_per_thread_ = part_size(depth_ * columns_ + (transpose_a ? packed_a_size(rows_, depth_) : 0), 1, 16);
}

void BlockedMatmul::multiply_part(int64_t part, int64_t first_k, const MatmulOperands& operands, float* scratch) const {
  const auto [m, n, k, transpose_a, transpose_b] = shape_;
  const int64_t width = panel_width();
  const Matrix a = shape_.a(operands.a);
  const Matrix b = shape_.b(operands.b);
  const int64_t first_row = part / column_parts_ * part_rows_;
  const int64_t first_column = part % column_parts_ * part_columns_;
  const int64_t end_row = std::min(m, first_row + part_rows_);
  const int64_t end_column = std::min(n, first_column + part_columns_);
  float* const copied_a = scratch + depth_ * columns_;

  const auto block_after = [&, k = k](int64_t k0, int64_t column) -> PrefetchRegion {
    if (is_streamed_) return {};
    if ((column += columns_) >= end_column) std::tie(k0, column) = std::pair(k0 + depth_, first_column);
    if (k0 >= k) return {b.data};
    const int64_t depth = std::min(depth_, k - k0);
    const int64_t columns = std::min(columns_, end_column - column);
    if (is_packed_) return {b.data + column * k + k0 * width, divide_up(columns, width), depth * width, k * width};
    return block_of(b.from(k0, column), depth, columns);
  };

  for (int64_t row = first_row; row < end_row; row += rows_) {
    const int64_t rows = std::min(rows_, end_row - row);
    for (int64_t k0 = first_k; k0 < std::min(k, first_k + round_); k0 += depth_) {
      const int64_t depth = std::min(depth_, k - k0);
      const bool is_a_packed = transpose_a && m > 128;
      if (is_a_packed) pack_a_panels(a.from(row, k0), rows, depth, copied_a);
      const Matrix strips = is_a_packed ? Matrix{copied_a} : a.from(row, k0);
      for (int64_t column = first_column; column < end_column; column += columns_) {
        const int64_t columns = std::min(columns_, end_column - column);
        const Panels panels = is_packed_   ? Panels{b.data + column * k + k0 * width, width, k * width}
                              : is_direct_ ? Panels{b.from(k0, column).data, n, width}
                                           : pack_panels(b.from(k0, column), depth, columns, scratch);
        float* const out = operands.c + row * n + column;
        const Matrix so_far = k0 == 0 ? operands.start.from(row, column) : Matrix{out, n};
        const EpilogueArgs epilogue = k0 + depth == k ? operands.epilogue.from(row * n + column) : EpilogueArgs{};
        macrokernel({rows, columns, depth, strips, panels, out, n, so_far, is_a_packed, epilogue},
                    block_after(k0, column));
      }
    }
  }
}

void BlockedMatmul::operator()(const MatmulOperands& operands, void* scratch) const {
  for (int64_t k0 = 0; k0 < shape_.k; k0 += round_) {
    if (k0 > 0) allow_interrupt();
    parallel_for(row_parts_ * column_parts_, kGrainSize, [&](Range range) {
      for (int64_t part = range.begin; part < range.end; ++part)
        multiply_part(part, k0, operands, static_cast<float*>(scratch) + part * scratch_per_thread_);
    });
  }
}

}  // namespace regraft::cpu
