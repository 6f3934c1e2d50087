#pragma once

#include <cstddef>

#include "backends/cpu/matmul/microkernel.h"

namespace regraft::cpu {

/// c[m, n] = a[m, k] b[k, n], where an operand may be stored transposed.
struct MatmulShape {
  int64_t m;
  int64_t n;
  int64_t k;
  bool transpose_a;
  bool transpose_b;

  Matrix a(const float* data) const { return transpose_a ? Matrix{data, 1, m} : Matrix{data, k}; }
  Matrix b(const float* data) const { return transpose_b ? Matrix{data, 1, k} : Matrix{data, n}; }
  /// In the units of `parallel_for`. With few rows, it is that of reading b.
  int64_t cost() const { return (m + 4) * n * k / 8; }
  /// How much of k to sum between two chances of an interrupt, in whole blocks of this depth.
  int64_t depth_of_round(int64_t block) const;
};

/// `start` and `epilogue` are as in a PanelMatmul.
struct MatmulOperands {
  const float* a;
  const float* b;
  float* c;
  Matrix start = {};
  EpilogueArgs epilogue = {};
};

/// A float32 matmul of any size, cut into blocks for the caches and shared among threads.
class BlockedMatmul {
 public:
  /// With `is_packed`, b comes as the panels of `pack_panels`.
  BlockedMatmul(const MatmulShape& shape, bool is_packed, int threads);

  size_t scratch_bytes() const { return sizeof(float) * scratch_per_thread_ * row_parts_ * column_parts_; }
  void operator()(const MatmulOperands& operands, void* scratch) const;

 private:
  void multiply_part(int64_t part, int64_t first_k, const MatmulOperands& operands, float* scratch) const;

  MatmulShape shape_;
  bool is_packed_;
  /// Whether b is read where it is, because too few rows would share a packed copy.
  bool is_direct_;
  /// Whether each packed panel is a block of its own. The processor then foresees the next, and is not told.
  bool is_streamed_;
  // The grid of threads, and the part of c that each has.
  int64_t row_parts_ = 1;
  int64_t column_parts_ = 1;
  int64_t part_rows_;
  int64_t part_columns_;
  // The size of a block.
  int64_t rows_;
  int64_t columns_;
  int64_t depth_;
  int64_t round_;
  int64_t scratch_per_thread_;
};

}  // namespace regraft::cpu
