#pragma once

#include <array>
#include <cstring>
#include <span>
#include <vector>

#include "runtime/backend.h"

// Walks over two arrays at once, and the one copy that all data movement is built on.
namespace regraft::cpu {

/// Where the elements of a block lie in memory, counted in elements. A stride may be zero or negative.
struct Placement {
  Shape strides;
  int64_t offset = 0;

  static Placement dense(const Shape& shape);
};

/// One axis of a walk, with its stride in each of the two arrays.
struct Stride {
  int64_t size = 1;
  int64_t from = 0;
  int64_t to = 0;
};

/// The same walk over the fewest axes: none of size 1, and none that merely continues the next.
std::vector<Stride> collapse(const Shape& shape, const Placement& from, const Placement& to);

/// An element count fits 63 bits, so this is room for any collapsed axes and two more.
using Position = std::array<int64_t, 65>;

/// Calls `body(from, to, position)` with both offsets of each step from `begin` up to `end`, in row-major order.
template <class Body>
void walk(std::span<const Stride> axes, int64_t begin, int64_t end, const Body& body) {
  Position position;
  int64_t from = 0;
  int64_t to = 0;
  int64_t rest = begin;
  for (size_t k = axes.size(); k-- > 0;) {
    position[k] = rest == 0 ? 0 : rest % axes[k].size;
    if (rest != 0) rest /= axes[k].size;
    from += position[k] * axes[k].from;
    to += position[k] * axes[k].to;
  }
  for (int64_t step = begin; step < end; ++step) {
    body(from, to, position);
    for (size_t k = axes.size(); k-- > 0;) {
      from += axes[k].from;
      to += axes[k].to;
      if (++position[k] < axes[k].size) break;
      position[k] = 0;
      from -= axes[k].size * axes[k].from;
      to -= axes[k].size * axes[k].to;
    }
  }
}

/// Copies `count` elements. Short runs, such as one block of channels, are spared a call to the C library.
template <class T>
void copy_run(const T* from, T* to, int64_t count) {
  constexpr int64_t kPiece = 16 / sizeof(T);
  if (count < kPiece) {
    for (int64_t i = 0; i < kPiece; ++i) {
      if (i < count) to[i] = from[i];
    }
  } else if (count <= 2 * kPiece) {
    std::memcpy(to, from, 16);
    std::memcpy(to + count - kPiece, from + count - kPiece, 16);
  } else {
    std::memcpy(to, from, count * sizeof(T));
  }
}

/// Moves a two-dimensional part of a block that is small enough to stay in cache.
using TileFunction = void (*)(const void* from, void* to, const Stride& rows, const Stride& columns);

/// For 4-byte elements whose rows are adjacent in the source, and whose columns are adjacent in the destination.
TileFunction transposing_tile();

/// Copies a block from one placement to another, tile by tile and in parallel.
class StridedCopy {
 public:
  enum class Mode : uint8_t { assign, add };

  /// No two elements of the destination may coincide.
  StridedCopy(DType dtype, const Shape& shape, const Placement& from, const Placement& to, Mode mode = Mode::assign);
  /// A whole array as it is.
  StridedCopy(DType dtype, const Shape& shape);

  void operator()(const void* from, void* to) const;
  /// As a Kernel, from operand 0 to output 0. In place, there is nothing to do.
  void operator()(const Buffers& buffers) const {
    if (buffers.inputs[0] != buffers.outputs[0]) (*this)(buffers.inputs[0], buffers.outputs[0]);
  }

 private:
  /// An axis that is cut into tiles.
  struct Tiled {
    Stride tile;
    /// The size of the last tile.
    int64_t rest = 1;
    /// Which of `outer_` counts the tiles.
    size_t counter = 0;
  };

  void plan_tiles(std::vector<Stride> axes, const Stride& rows, const Stride& columns, int64_t widest);
  Stride tile_at(const Tiled& axis, const Position& position) const;

  int64_t width_;
  int64_t from_offset_;
  int64_t to_offset_;
  TileFunction move_tile_ = nullptr;
  Tiled rows_;
  Tiled columns_;
  std::vector<Stride> outer_;
  int64_t tiles_ = 0;
};

}  // namespace regraft::cpu
