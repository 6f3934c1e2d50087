#pragma once

#include <cstdint>

namespace regraft::cpu {

/// The operands of an Epilogue, null where it has none. All but the bias lie in memory as the result does.
struct EpilogueArgs {
  const float* bias = nullptr;
  const float* addend = nullptr;
  const float* gate = nullptr;
  bool relu = false;

  /// Whether there is more to it than the bias, which kernels add by themselves.
  bool is_needed() const { return addend || gate || relu; }

  EpilogueArgs from(int64_t offset) const {
    return {bias, addend ? addend + offset : nullptr, gate ? gate + offset : nullptr, relu};
  }
};

}  // namespace regraft::cpu
