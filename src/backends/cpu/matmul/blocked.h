#pragma once

#include <cstddef>

#include "backends/cpu/matmul/microkernel.h"
#include "backends/cpu/matmul/words.h"

namespace regraft::cpu {

/// c[m, n] = a[m, k] b[k, n], where an operand may be stored transposed.
struct MatmulShape {
  int64_t m;
  int64_t n;
  int64_t k;
  bool transpose_a;
  bool transpose_b;

  template <class T>
  MatrixOf<T> a(const T* data) const {
    return transpose_a ? MatrixOf<T>{data, 1, m} : MatrixOf<T>{data, k};
  }
  template <class T>
  MatrixOf<T> b(const T* data) const {
    return transpose_b ? MatrixOf<T>{data, 1, k} : MatrixOf<T>{data, n};
  }
  StoredMatrix stored_a(DType dtype) const { return StoredMatrix::of(dtype, transpose_a ? k : m, transpose_a ? m : k); }
  StoredMatrix stored_b(DType dtype) const { return StoredMatrix::of(dtype, transpose_b ? n : k, transpose_b ? k : n); }

  /// In the units of `parallel_for`. With few rows, it is that of reading b.
  int64_t cost() const { return (m + 4) * n * k / 8; }
  /// How much of k to sum between two chances of an interrupt, in whole blocks of this depth.
  int64_t depth_of_round(int64_t block) const;
};

/// Only for sums of 32 bits. An operand without an encoding has their dtype.
struct MatmulFormats {
  Arithmetic arithmetic = Arithmetic::plain;
  Encoding a = {};
  Encoding b = {};
};

/// `start` and `epilogue` are as in a PanelMatmul.
template <class T>
struct MatmulOperandsOf {
  MatrixData a;
  MatrixData b;
  T* c;
  MatrixOf<T> start = {};
  EpilogueArgs epilogue = {};
};

/// A matmul of any size but 0, cut into blocks for the caches and into parts for threads.
template <class T>
class BlockedMatmulOf {
 public:
  /// With `is_packed`, b comes as the panels of `pack_panels`, and the arithmetic is plain. With
  /// `may_cut_depth`, parts may share a sum, so there can be no epilogue, and `run_part` cannot be used.
  BlockedMatmulOf(const MatmulShape& shape, bool is_packed, int threads, const MatmulFormats& formats = {},
                  bool may_cut_depth = false);

  int64_t parts() const { return row_parts_ * column_parts_ * depth_parts_; }
  size_t scratch_bytes() const {
    return sizeof(T) * (scratch_per_part_ * parts() + partial_size() * (depth_parts_ - 1));
  }
  void operator()(const MatmulOperandsOf<T>& operands, void* scratch) const;
  /// On this thread, with one part's share of the scratch memory.
  void run_part(int64_t part, const MatmulOperandsOf<T>& operands, void* scratch) const {
    multiply_part(part, 0, shape_.k, operands, static_cast<T*>(scratch));
  }

 private:
  int64_t partial_size() const { return round_up(shape_.m * shape_.n, 16); }
  void choose_parts(int threads, bool may_cut_depth);
  void multiply_part(int64_t part, int64_t first_k, int64_t end_k, const MatmulOperandsOf<T>& operands,
                     T* scratch) const;
  PrefetchRegion region_of_b(const MatrixData& b, int64_t k0, int64_t column, int64_t columns) const;

  MatmulShape shape_;
  MatmulFormats formats_;
  bool is_packed_;
  /// Whether b is read where it is, because too few rows would share a packed copy.
  bool is_direct_;
  /// Whether each pair of packed panels is a block of its own. The processor then foresees the next, and is not told.
  bool is_streamed_;
  // The grid of threads, and the part of c that each has.
  int64_t row_parts_ = 1;
  int64_t column_parts_ = 1;
  int64_t depth_parts_ = 1;
  int64_t part_rows_ = 0;
  int64_t part_columns_ = 0;
  int64_t part_depth_;
  // The size of a block.
  int64_t rows_;
  int64_t columns_;
  int64_t depth_;
  int64_t round_;
  int64_t scratch_per_part_;
};

using MatmulOperands = MatmulOperandsOf<float>;
using BlockedMatmul = BlockedMatmulOf<float>;

}  // namespace regraft::cpu
