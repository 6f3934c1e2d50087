#pragma once

#include <span>

#include "backends/cpu/epilogue.h"
#include "regraft/array.h"

// A matmul whose operands are found through tables of offsets, so that a matrix of windows need never be written out.
// Offsets are in elements.
namespace regraft::cpu::implicit {

/// Where one thing lies in two arrays.
struct Offsets {
  int64_t first;
  int64_t second;
};

/// Columns that lie side by side in b, and so are one vector. All of its lanes are read, even if fewer count.
struct Columns {
  int64_t b;
  int64_t c;
  int64_t count;
};

/// c[row + column] = the sum of a[row + term] b[term + column], in the order of the terms.
struct IndirectMatmul {
  const void* a;
  const void* b;
  void* c;
  /// In a and c.
  std::span<const Offsets> rows;
  std::span<const Columns> vectors;
  /// In a and b.
  std::span<const Offsets> terms;
  /// Between the columns of one vector in c.
  int64_t column_stride = 1;
  bool adds_to_c = false;
  /// Only for float32. The bias has a number for each column of whole vectors, or else for each row.
  EpilogueArgs epilogue = {};
  bool has_bias_by_row = false;
};

struct IndirectKernel {
  /// On one thread.
  void (*multiply)(const IndirectMatmul&);
  int64_t lanes;
  /// The columns of its best tile.
  int64_t panel_width;
};

/// For floats and integers of 32 or 64 bits.
IndirectKernel indirect_kernel(DType dtype);

}  // namespace regraft::cpu::implicit
