#include "backends/cpu/matmul/blocked.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <type_traits>

#include "array/index_math.h"
#include "backends/cpu/parallel.h"

namespace regraft::cpu {
namespace {

/// A strip of a, with rows this long, stays in the first-level cache.
constexpr int64_t kDepthBytes = 1536;
/// A block of b stays in the second-level cache, beside the next one as it arrives.
constexpr int64_t kBlockBytes = int64_t{192} * 1024;
/// So few rows of a stay in the cache while all of b passes.
constexpr int64_t kFewRows = 48;
/// The rows of a transposed or encoded a that are copied at a time.
constexpr int64_t kCopiedRows = 1536;
/// A thread's share of a sum is at least this long.
constexpr int64_t kLeastSharedDepth = 256;
/// Blocks of an encoded matrix start at a multiple of this, and so at a whole word, byte and vector.
constexpr int64_t kEncodedUnit = 16;

/// The size of `parts` equal parts, in whole units.
int64_t part_size(int64_t size, int64_t parts, int64_t unit) { return round_up(divide_up(size, parts), unit); }

}  // namespace

int64_t MatmulShape::depth_of_round(int64_t block) const {
  return block * std::min(items_per_round((m + 4) * n * block / 8), divide_up(k, block));
}

template <class T>
BlockedMatmulOf<T>::BlockedMatmulOf(const MatmulShape& shape, bool is_packed, int threads, const MatmulFormats& formats,
                                    bool may_cut_depth)
    : shape_(shape), formats_(formats), is_packed_(is_packed) {
  const auto [m, n, k, transpose_a, transpose_b] = shape;
  if (formats.arithmetic != Arithmetic::plain) {
    if (!formats.a) formats_.a = {shape.stored_a(dtype_of<T>())};
    if (!formats.b) formats_.b = {shape.stored_b(dtype_of<T>())};
  }
  const int64_t width = panel_width<T>();
  is_direct_ = !is_packed && !formats_.b && !transpose_b && n % (width / 2) == 0 && (m <= 2 * kMR || n * k <= 8192);
  choose_parts(threads, may_cut_depth);

  constexpr int64_t kSize = sizeof(T);
  const int64_t terms = terms_per_word(formats.arithmetic);
  const int64_t depth_blocks = round_up(divide_up(k, kDepthBytes / kSize * terms), depth_parts_);
  depth_ = part_size(k, depth_blocks, formats_.a || formats_.b ? kEncodedUnit * terms : 1);
  part_depth_ = part_size(k, depth_parts_, depth_);
  depth_parts_ = divide_up(k, part_depth_);
  round_ = shape.depth_of_round(depth_);
  const int64_t words = depth_ / terms;
  is_streamed_ = is_packed && part_rows_ <= kFewRows;
  // The microkernel may take two panels at a time.
  const int64_t blocks = divide_up(part_columns_ * words * kSize, kBlockBytes);
  columns_ = is_streamed_ ? 2 * width : std::min(part_columns_, part_size(part_columns_, blocks, 2 * width));
  rows_ = part_rows_;
  int64_t copy_of_a = 0;
  if (formats_.a) {
    rows_ = part_size(part_rows_, divide_up(part_rows_, kCopiedRows), kEncodedUnit);
    copy_of_a = rows_ * word_row_stride(words);
  } else if (transpose_a) {
    rows_ = part_size(part_rows_, divide_up(part_rows_, kCopiedRows), kMR);
    copy_of_a = packed_a_size(rows_, depth_);
  }
  scratch_per_part_ = round_up(words * columns_ + copy_of_a, 16);
}

// Threads that share rows each read those of a, and threads that share columns each pack those of b. Other kernels give
// each thread whole rows, so cutting rows also moves a and c between the cores, which costs most in a loop. Threads
// that share a sum read nothing twice, but their results must then be added up. Times are for each unit of k.
template <class T>
void BlockedMatmulOf<T>::choose_parts(int threads, bool may_cut_depth) {
  const auto [m, n, k, transpose_a, transpose_b] = shape_;
  int64_t least_time = std::numeric_limits<int64_t>::max();
  const int64_t most_sharers = may_cut_depth ? std::clamp<int64_t>(k / kLeastSharedDepth, 1, threads) : 1;
  for (int64_t sharers = 1; sharers <= most_sharers; ++sharers) {
    for (int64_t parts = 1; parts * sharers <= threads; ++parts) {
      const int64_t rows = std::min(m, part_size(m, parts, formats_.a && transpose_a ? kEncodedUnit : 2));
      const int64_t columns = part_size(n, threads / sharers / parts, panel_width<T>());
      const int64_t reading = rows * (transpose_a ? 12 : 3) + columns * (is_packed_ || is_direct_ ? 3 : 12);
      const int64_t moving = columns < n ? (is_packed_ ? 28 : 8) * (rows + rows * columns / k) : 0;
      const int64_t adding = sharers > 1 ? (24 * rows * columns + kGrainSize) / k : 0;
      const int64_t time = (rows * columns + reading + moving) / sharers + adding;
      if (time >= least_time) continue;
      least_time = time;
      part_rows_ = rows;
      part_columns_ = columns;
      depth_parts_ = sharers;
    }
  }
  row_parts_ = divide_up(m, part_rows_);
  column_parts_ = divide_up(n, part_columns_);
}

template <class T>
PrefetchRegion BlockedMatmulOf<T>::region_of_b(const MatrixData& b, int64_t k0, int64_t column, int64_t columns) const {
  const auto* const elements = static_cast<const T*>(b.levels);
  const int64_t k = shape_.k;
  if (k0 >= k) return {elements};
  const int64_t depth = std::min(depth_, k - k0);
  if (is_packed_) {
    const int64_t width = panel_width<T>();
    return {elements + column * k + k0 * width, divide_up(columns, width), depth * width, k * width};
  }
  const StoredMatrix stored = formats_.b ? formats_.b.levels : shape_.stored_b(dtype_of<T>());
  const MatrixBlock block = MatrixLines{{formats_.b, b}, shape_.transpose_b, column, columns, k0, depth}.block();
  return {stored.at(elements, block.row, block.column), block.rows, block.columns * stored.bits / 8,
          stored.row_bytes()};
}

template <class T>
void BlockedMatmulOf<T>::multiply_part(int64_t part, int64_t first_k, int64_t end_k,
                                       const MatmulOperandsOf<T>& operands, T* scratch) const {
  const auto [m, n, k, transpose_a, transpose_b] = shape_;
  const Arithmetic arithmetic = formats_.arithmetic;
  const int64_t terms = terms_per_word(arithmetic);
  const int64_t width = panel_width<T>();
  const MatrixOf<T> a = shape_.a(static_cast<const T*>(operands.a.levels));
  const MatrixOf<T> b = shape_.b(static_cast<const T*>(operands.b.levels));
  const int64_t first_row = part / column_parts_ * part_rows_;
  const int64_t first_column = part % column_parts_ * part_columns_;
  const int64_t end_row = std::min(m, first_row + part_rows_);
  const int64_t end_column = std::min(n, first_column + part_columns_);
  const bool is_a_packed = transpose_a && m > 128 && !formats_.a;
  T* const copied_a = scratch + depth_ / terms * columns_;

  const auto strips_of = [&](const MatrixLines& rows, int64_t words) -> MatrixOf<T> {
    if (formats_.a) {
      pack_left_words(arithmetic, rows, copied_a, word_row_stride(words));
      return {copied_a, word_row_stride(words)};
    }
    if (!is_a_packed) return a.from(rows.first, rows.first_term);
    pack_a_panels(a.from(rows.first, rows.first_term), rows.count, words, copied_a);
    return {copied_a};
  };
  const auto panels_of = [&](const MatrixLines& columns, int64_t words) -> PanelsOf<T> {
    if (formats_.b) {
      pack_right_words(arithmetic, columns, scratch);
      return {scratch, width, words * width};
    }
    if (is_packed_) return {b.data + columns.first * shape_.k + columns.first_term * width, width, shape_.k * width};
    const MatrixOf<T> corner = b.from(columns.first_term, columns.first);
    return is_direct_ ? PanelsOf<T>{corner.data, shape_.n, width} : pack_panels(corner, words, columns.count, scratch);
  };
  const auto block_after = [&](int64_t k0, int64_t column) -> PrefetchRegion {
    if (is_streamed_) return {};
    const bool is_last = column + columns_ >= end_column;
    column = is_last ? first_column : column + columns_;
    return region_of_b(operands.b, is_last ? k0 + depth_ : k0, column, std::min(columns_, end_column - column));
  };

  for (int64_t row = first_row; row < end_row; row += rows_) {
    for (int64_t k0 = first_k; k0 < end_k; k0 += depth_) {
      const int64_t depth = std::min(depth_, k - k0);
      const int64_t words = terms == 1 ? depth : divide_up(depth, terms);
      const MatrixLines rows{{formats_.a, operands.a}, !transpose_a, row, std::min(rows_, end_row - row), k0, depth};
      const MatrixOf<T> strips = strips_of(rows, words);
      for (int64_t column = first_column; column < end_column; column += columns_) {
        const MatrixLines columns{
            {formats_.b, operands.b}, transpose_b, column, std::min(columns_, end_column - column), k0, depth};
        T* const out = operands.c + row * n + column;
        const MatrixOf<T> so_far = k0 % part_depth_ == 0 ? operands.start.from(row, column) : MatrixOf<T>{out, n};
        const EpilogueArgs epilogue = k0 + depth == k ? operands.epilogue.from(row * n + column) : EpilogueArgs{};
        const PanelMatmulOf<T> block{rows.count, columns.count, words,       strips,  panels_of(columns, words), out,
                                     n,          so_far,        is_a_packed, epilogue};
        const PrefetchRegion next = block_after(k0, column);
        if (arithmetic == Arithmetic::plain) {
          macrokernel(block, next);
        } else if constexpr (std::is_same_v<T, float>) {
          multiply_bfloat16_pairs(block, next);
        } else if constexpr (std::is_same_v<T, uint32_t>) {
          multiply_levels(arithmetic, block, next, rows, columns);
        }
      }
    }
  }
}

template <class T>
void BlockedMatmulOf<T>::operator()(const MatmulOperandsOf<T>& operands, void* scratch) const {
  const int64_t grid = row_parts_ * column_parts_;
  T* const partials = static_cast<T*>(scratch) + parts() * scratch_per_part_;
  for (int64_t k0 = 0; k0 < part_depth_; k0 += round_) {
    if (k0 > 0) allow_interrupt();
    parallel_for(parts(), kGrainSize, [&](Range range) {
      for (int64_t part = range.begin; part < range.end; ++part) {
        const int64_t sharer = part / grid;
        const int64_t first = sharer * part_depth_;
        const int64_t end = std::min(shape_.k, first + std::min(k0 + round_, part_depth_));
        multiply_part(part % grid, first + k0, end,
                      sharer == 0
                          ? operands
                          : MatmulOperandsOf<T>{operands.a, operands.b, partials + (sharer - 1) * partial_size()},
                      static_cast<T*>(scratch) + part * scratch_per_part_);
      }
    });
  }
  if (depth_parts_ == 1) return;
  parallel_for(shape_.m * shape_.n, depth_parts_, [&](Range range) {
    for (int64_t i = 0; i + 1 < depth_parts_; ++i) {
      const T* const partial = partials + i * partial_size();
      std::transform(partial + range.begin, partial + range.end, operands.c + range.begin, operands.c + range.begin,
                     std::plus<>());
    }
  });
}

template class BlockedMatmulOf<float>;
template class BlockedMatmulOf<double>;
template class BlockedMatmulOf<uint32_t>;
template class BlockedMatmulOf<uint64_t>;

}  // namespace regraft::cpu
