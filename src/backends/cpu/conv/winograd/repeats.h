#pragma once

#include "backends/cpu/conv/winograd/geometry.h"

namespace regraft::cpu::winograd {

/// Finds the 3x3 windows that occur more than once in an image, as in flat regions, stripes and copies. The plain sum
/// gives them equal results, where Winograd's rounding depends on the rest of the tile and would break the tie.
class RepeatFinder {
 public:
  /// Its scratch memory starts at `scratch_end`, and is free again after each call.
  RepeatFinder(const Geometry& geometry, size_t& scratch_end);

  /// Plans every tile. `next` has an entry for each pixel of the result. From each leader it leads through the pixels
  /// of that image with the same window, and ends in -1.
  void operator()(const float* x, TilePlan* plans, int32_t* next, void* scratch) const;

  /// Of a hash table with open addressing.
  struct Slot {
    uint32_t hash;
    int32_t item;
  };

  /// A bit for each of 32 ranges of hashes.
  struct BloomFilter {
    uint32_t once;
    uint32_t twice;
  };

 private:
  Geometry geometry_;
  int threads_;
  int64_t slots_;
  /// For each pixel of the input: its hash, and then a number that only equal pixels share.
  Piece<uint32_t> labels_;
  Piece<BloomFilter> filters_;
  Piece<Slot> tables_;
};

}  // namespace regraft::cpu::winograd
