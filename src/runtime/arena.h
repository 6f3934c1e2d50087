#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace regraft {

/// Memory that is in use from the step `first` to the step `last`.
struct Block {
  size_t bytes;
  int first;
  int last;
  size_t* offset;
};

enum class Packing : uint8_t {
  /// In one pass, and reusing memory that is still in the cache.
  quick,
  /// Also tries placing the largest blocks first, which leaves fewer gaps but takes quadratic time.
  tight,
};

/// Sets the offsets of blocks, which come in the order of `first`, and returns the size of their arena.
size_t pack(const std::vector<Block>& blocks, Packing packing);

}  // namespace regraft
