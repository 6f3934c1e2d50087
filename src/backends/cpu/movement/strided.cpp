#include "backends/cpu/movement/strided.h"

#include <algorithm>
#include <numeric>

#include "array/index_math.h"
#include "backends/cpu/parallel.h"
#include "backends/cpu/reduction/combine.h"

namespace regraft::cpu {
namespace {

// A tile of this many 4-byte elements fits the first-level cache twice, as source and as destination.
constexpr int64_t kTileElements = 4096;
constexpr int64_t kSquareSide = 64;

template <class T>
void assign_tile(const void* source, void* destination, const Stride& rows, const Stride& columns) {
  const Stride along = columns;
  const auto each_row = [&, across = rows](auto move_row) {
    for (int64_t row = 0; row < across.size; ++row) {
      move_row(static_cast<const T*>(source) + row * across.from, static_cast<T*>(destination) + row * across.to);
    }
  };
  if (along.to == 1 && along.from == 1) {
    each_row([&](const T* from, T* to) { copy_run(from, to, along.size); });
  } else if (along.to == 1 && along.from == 0) {
    each_row([&](const T* from, T* to) { std::fill_n(to, along.size, T{*from}); });
  } else {
    each_row([&](const T* from, T* to) {
      for (int64_t i = 0; i < along.size; ++i) to[i * along.to] = from[i * along.from];
    });
  }
}

template <class T, class Op>
void combine_tile(const void* source, void* destination, const Stride& rows, const Stride& columns) {
  const Stride along = columns;
  for (int64_t row = 0; row < rows.size; ++row) {
    const T* __restrict from = static_cast<const T*>(source) + row * rows.from;
    T* __restrict to = static_cast<T*>(destination) + row * rows.to;
    if (along.from == 1 && along.to == 1) {
      for (int64_t i = 0; i < along.size; ++i) to[i] = Op::apply(to[i], from[i]);
    } else {
      for (int64_t i = 0; i < along.size; ++i) to[i * along.to] = Op::apply(to[i * along.to], from[i * along.from]);
    }
  }
}

Stride take_out(std::vector<Stride>& axes, std::vector<Stride>::iterator axis) {
  const Stride taken = *axis;
  axes.erase(axis);
  return taken;
}

Stride take_last(std::vector<Stride>& axes) { return axes.empty() ? Stride{} : take_out(axes, axes.end() - 1); }

/// How far a step along the axis jumps in the array where it jumps least.
int64_t shortest_jump(const Stride& axis) {
  return axis.from == 0 ? std::abs(axis.to) : std::min(std::abs(axis.from), std::abs(axis.to));
}

}  // namespace

Placement Placement::dense(const Shape& shape) {
  Shape strides(shape.size());
  std::exclusive_scan(shape.rbegin(), shape.rend(), strides.rbegin(), int64_t{1}, Multiply::apply<int64_t>);
  return {strides};
}

std::vector<Stride> collapse(const Shape& shape, const Placement& from, const Placement& to) {
  if (element_count(shape) == 0) return {{.size = 0}};
  std::vector<Stride> axes;
  for (size_t k = 0; k < shape.size(); ++k) {
    Stride axis{shape[k], from.strides[k], to.strides[k]};
    if (axis.size == 1) continue;
    if (!axes.empty() && axes.back().from == axis.size * axis.from && axes.back().to == axis.size * axis.to) {
      axis.size *= take_last(axes).size;
    }
    axes.push_back(axis);
  }
  return axes;
}

StridedCopy::StridedCopy(DType dtype, const Shape& shape)
    : StridedCopy(dtype, shape, Placement::dense(shape), Placement::dense(shape)) {}

StridedCopy::StridedCopy(DType dtype, const Shape& shape, const Placement& from, const Placement& to, Mode mode)
    : width_(static_cast<int64_t>(size_of(dtype))), from_offset_(from.offset), to_offset_(to.offset) {
  if (element_count(shape) == 0) return;
  std::vector<Stride> axes = collapse(shape, from, to);
  const Stride columns = take_last(axes);
  // In a transposition, tiles span the innermost axis of each array, so that both are touched in whole cache lines.
  const auto adjacent = std::ranges::find(axes, 1, &Stride::from);
  const bool transposes = columns.to == 1 && std::abs(columns.from) > 1 && adjacent != axes.end();
  const Stride rows = transposes ? take_out(axes, adjacent) : take_last(axes);

  if (mode == Mode::add) {
    move_tile_ = dispatch_arithmetic(dtype, []<class T>(T) -> TileFunction { return combine_tile<T, Add>; });
  } else if (transposes && width_ == 4) {
    move_tile_ = transposing_tile();
  } else {
    move_tile_ = dispatch_width(dtype, []<class T>(T) -> TileFunction { return assign_tile<T>; });
  }
  const int64_t widest = transposes ? std::max(kSquareSide, kTileElements / rows.size / 8 * 8) : 4 * kTileElements;
  plan_tiles(std::move(axes), rows, columns, widest);
}

void StridedCopy::plan_tiles(std::vector<Stride> axes, const Stride& rows, const Stride& columns, int64_t widest) {
  const auto cut = [&](const Stride& axis, int64_t longest) -> Tiled {
    const int64_t size = std::min(axis.size, longest);
    const int64_t count = divide_up(axis.size, size);
    axes.push_back({count, size * axis.from, size * axis.to});
    return {{size, axis.from, axis.to}, axis.size - (count - 1) * size};
  };
  columns_ = cut(columns, widest);
  const int64_t tallest = divide_up(kTileElements, columns_.tile.size);
  rows_ = cut(rows, tallest < 8 ? tallest : tallest / 8 * 8);

  // Short jumps go innermost, so that a cache line which two tiles share is still there for the second.
  std::vector<size_t> order(axes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater<>(),
                    [&](size_t k) { return axes[k].size == 1 ? INT64_MAX : shortest_jump(axes[k]); });
  tiles_ = 1;
  for (const size_t k : order) {
    if (k == axes.size() - 2) columns_.counter = outer_.size();
    if (k == axes.size() - 1) rows_.counter = outer_.size();
    outer_.push_back(axes[k]);
    tiles_ *= axes[k].size;
  }
}

Stride StridedCopy::tile_at(const Tiled& axis, const Position& position) const {
  const bool is_last = position[axis.counter] == outer_[axis.counter].size - 1;
  return {is_last ? axis.rest : axis.tile.size, axis.tile.from, axis.tile.to};
}

void StridedCopy::operator()(const void* from, void* to) const {
  if (tiles_ == 0) return;
  const std::byte* source = static_cast<const std::byte*>(from) + from_offset_ * width_;
  std::byte* destination = static_cast<std::byte*>(to) + to_offset_ * width_;
  if (tiles_ == 1) return move_tile_(source, destination, rows_.tile, columns_.tile);
  parallel_for(tiles_, rows_.tile.size * columns_.tile.size, [&](Range range) {
    walk(outer_, range.begin, range.end, [&](int64_t read, int64_t write, const Position& position) {
      move_tile_(source + read * width_, destination + write * width_, tile_at(rows_, position),
                 tile_at(columns_, position));
    });
  });
}

}  // namespace regraft::cpu
