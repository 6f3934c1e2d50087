#pragma once

#include <cmath>
#include <cstdint>

namespace regraft::cpu {

/// The operands of an Epilogue, null where it has none. All but the bias lie in memory as the result does.
struct EpilogueArgs {
  const float* bias = nullptr;
  const float* addend = nullptr;
  const float* relu_mask = nullptr;
  bool relu = false;
  float ceiling = INFINITY;

  /// Whether there is more to it than the bias, which kernels add by themselves.
  bool is_needed() const { return addend || relu_mask || relu; }

  EpilogueArgs from(int64_t offset) const {
    return {bias, addend ? addend + offset : nullptr, relu_mask ? relu_mask + offset : nullptr, relu, ceiling};
  }
};

}  // namespace regraft::cpu
