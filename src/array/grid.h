#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace regraft {

/// Tells whether floats are all whole numbers, or all small multiples of one power of two. Sums of products of such
/// numbers are often exact, and so have zeros and ties that any other way of computing them would lose.
class CoarseGrid {
 public:
  /// Whether all numbers so far are. Most data is refused within its first few.
  bool admit(float number) {
    if (number == 0) return true;
    const auto bits = std::bit_cast<uint32_t>(number);
    const auto exponent = static_cast<int>(bits >> kFractionBits & 0xff) - 127;
    highest_bit_ = std::max(highest_bit_, exponent);
    lowest_bit_ = std::min(lowest_bit_, exponent - kFractionBits + std::countr_zero(bits | 1U << kFractionBits));
    return lowest_bit_ >= 0 || highest_bit_ - lowest_bit_ < kMostBits;
  }

 private:
  static constexpr int kFractionBits = 23;
  /// The product of two such numbers fits a float.
  static constexpr int kMostBits = 12;

  int highest_bit_ = -128;
  int lowest_bit_ = 128;
};

}  // namespace regraft
