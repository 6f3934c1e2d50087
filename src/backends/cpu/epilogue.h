#pragma once

#include <cmath>
#include <cstdint>

#include "backends/cpu/elementwise/element_loops.h"

// What a matmul or a convolution does to its result while that is in registers, or in the first-level cache.
namespace regraft {
struct Buffers;
}

namespace regraft::cpu {

/// The operands of an Epilogue, null where it has none. All but the bias lie in memory as the result does.
struct EpilogueArgs {
  const float* bias = nullptr;
  const float* addend = nullptr;
  const float* relu_mask = nullptr;
  bool relu = false;
  float ceiling = INFINITY;
  ElementLoop activation = nullptr;

  /// Whether there is more to do in registers than the bias, which kernels add by themselves.
  bool is_needed() const { return addend || relu_mask || relu; }

  void advance(int64_t offset) {
    if (addend) addend += offset;
    if (relu_mask) relu_mask += offset;
  }
  EpilogueArgs from(int64_t offset) const {
    EpilogueArgs moved = *this;
    moved.advance(offset);
    return moved;
  }

  /// For results that have just been stored.
  void activate(float* results, int64_t count) const {
    const void* const operand = results;
    if (activation) activation(results, &operand, count);
  }
};

/// In this order. `bias`, `addend` and `relu_mask` each bring an operand.
struct Epilogue {
  /// One number for each channel.
  bool bias = false;
  bool addend = false;
  bool relu = false;
  /// Of the ReLU, as 6 is of a ReLU6.
  float ceiling = INFINITY;
  /// Zeroes the result where the operand is not positive, as the derivative of a ReLU does.
  bool relu_mask = false;
  /// Any other function of one operand.
  ElementLoop activation = nullptr;

  bool operator==(const Epilogue&) const = default;
  size_t operand_count() const { return (bias ? 1 : 0) + (addend ? 1 : 0) + (relu_mask ? 1 : 0); }
  bool has_nonlinearity() const { return relu || relu_mask || activation; }
  /// Its operands start at input `first`.
  EpilogueArgs on(const Buffers& buffers, size_t first = 2) const;

  /// Ends with `node`, which reads the result as its operand `side`. Returns whether it could.
  bool add_nonlinearity(const ir::Node& node, size_t side, Tensors& operands);
};

}  // namespace regraft::cpu
