// Transposes a tile of 4-byte elements in vector registers.
#include <algorithm>

#include "backends/cpu/movement/strided.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/movement/transpose.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace regraft::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

/// The source holds `lines` lines of `length` elements each, and the destination `length` lines of `lines`.
struct Tile {
  const uint32_t* from;
  uint32_t* to;
  int64_t lines;
  int64_t length;
  int64_t from_pitch;
  int64_t to_pitch;
};

/// Where the piece that would start at `at` does start: the last one overlaps its neighbour rather than overrun.
HWY_INLINE int64_t clamped_start(int64_t at, int64_t piece, int64_t size) { return std::min(at, size - piece); }

#if HWY_TARGET != HWY_SCALAR && !HWY_HAVE_SCALABLE

/// Four elements of one line, and in a 256-bit vector also of the fourth line after it.
template <class D>
HWY_INLINE hn::Vec<D> load_quads(D d, const uint32_t* from, int64_t pitch) {
  if constexpr (hn::MaxLanes(D()) == 4) {
    return hn::LoadU(d, from);
  } else {
    const hn::Half<D> half;
    return hn::Combine(d, hn::LoadU(half, from + 4 * pitch), hn::LoadU(half, from));
  }
}

/// Four elements of as many lines as there are lanes, at a time. No shuffle crosses a 128-bit block.
template <class D>
HWY_INLINE bool transpose_quads(D d, const Tile& tile) {
  constexpr int64_t kLanes = hn::MaxLanes(D());
  if (tile.lines < kLanes || tile.length < 4) return false;
  const hn::Repartition<uint64_t, D> pairs;
  const auto [source, destination, lines, length, from_pitch, to_pitch] = tile;
  for (int64_t i = 0; i < length; i += 4) {
    const int64_t element = clamped_start(i, 4, length);
    for (int64_t j = 0; j < lines; j += kLanes) {
      const int64_t line = clamped_start(j, kLanes, lines);
      const uint32_t* from = source + line * from_pitch + element;
      uint32_t* to = destination + element * to_pitch + line;
      const auto v0 = load_quads(d, from, from_pitch);
      const auto v1 = load_quads(d, from + from_pitch, from_pitch);
      const auto v2 = load_quads(d, from + 2 * from_pitch, from_pitch);
      const auto v3 = load_quads(d, from + 3 * from_pitch, from_pitch);
      const auto low01 = hn::BitCast(pairs, hn::InterleaveLower(d, v0, v1));
      const auto low23 = hn::BitCast(pairs, hn::InterleaveLower(d, v2, v3));
      const auto high01 = hn::BitCast(pairs, hn::InterleaveUpper(d, v0, v1));
      const auto high23 = hn::BitCast(pairs, hn::InterleaveUpper(d, v2, v3));
      hn::StoreU(hn::BitCast(d, hn::InterleaveLower(pairs, low01, low23)), d, to);
      hn::StoreU(hn::BitCast(d, hn::InterleaveUpper(pairs, low01, low23)), d, to + to_pitch);
      hn::StoreU(hn::BitCast(d, hn::InterleaveLower(pairs, high01, high23)), d, to + 2 * to_pitch);
      hn::StoreU(hn::BitCast(d, hn::InterleaveUpper(pairs, high01, high23)), d, to + 3 * to_pitch);
    }
  }
  return true;
}

bool transpose_quads(const Tile& tile) {
  return transpose_quads(hn::CappedTag<uint32_t, 8>(), tile) || transpose_quads(hn::CappedTag<uint32_t, 4>(), tile);
}

#else
bool transpose_quads(const Tile&) { return false; }
#endif

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
/// Squares of whole cache lines, each read and written once. Parting even from odd lanes four times transposes one.
bool transpose_squares(const Tile& tile) {
  constexpr int64_t kSide = 16;
  if (tile.lines < kSide || tile.length < kSide) return false;
  const hn::ScalableTag<uint32_t> d;
  const auto [source, destination, lines, length, from_pitch, to_pitch] = tile;
  for (int64_t j = 0; j < lines; j += kSide) {
    const int64_t line = clamped_start(j, kSide, lines);
    for (int64_t i = 0; i < length; i += kSide) {
      const int64_t element = clamped_start(i, kSide, length);
      hn::Vec<decltype(d)> rounds[5][kSide];
#pragma GCC unroll 16
      for (int k = 0; k < kSide; ++k) rounds[0][k] = hn::LoadU(d, source + (line + k) * from_pitch + element);
#pragma GCC unroll 32
      for (int pair = 0; pair < 4 * kSide / 2; ++pair) {
        const auto* const before = rounds[pair / 8] + pair % 8 * 2;
        rounds[pair / 8 + 1][pair % 8] = hn::ConcatEven(d, before[1], before[0]);
        rounds[pair / 8 + 1][pair % 8 + 8] = hn::ConcatOdd(d, before[1], before[0]);
      }
#pragma GCC unroll 16
      for (int k = 0; k < kSide; ++k) hn::StoreU(rounds[4][k], d, destination + (element + k) * to_pitch + line);
    }
  }
  return true;
}
#else
bool transpose_squares(const Tile&) { return false; }
#endif

/// Three planes into pixels, or pixels into three planes.
bool transpose_colours(const Tile& tile) {
  const hn::CappedTag<uint32_t, 8> d;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  const auto [from, to, lines, length, from_pitch, to_pitch] = tile;
  if (lines == 3 && to_pitch == 3 && length >= lanes) {
    for (int64_t i = 0; i < length; i += lanes) {
      const int64_t pixel = clamped_start(i, lanes, length);
      hn::StoreInterleaved3(hn::LoadU(d, from + pixel), hn::LoadU(d, from + from_pitch + pixel),
                            hn::LoadU(d, from + 2 * from_pitch + pixel), d, to + 3 * pixel);
    }
    return true;
  }
  if (length == 3 && from_pitch == 3 && lines >= lanes) {
    for (int64_t i = 0; i < lines; i += lanes) {
      const int64_t pixel = clamped_start(i, lanes, lines);
      hn::Vec<decltype(d)> red, green, blue;
      hn::LoadInterleaved3(d, from + 3 * pixel, red, green, blue);
      hn::StoreU(red, d, to + pixel);
      hn::StoreU(green, d, to + to_pitch + pixel);
      hn::StoreU(blue, d, to + 2 * to_pitch + pixel);
    }
    return true;
  }
  return false;
}

}  // namespace

void transpose_tile(const void* from, void* to, const Stride& rows, const Stride& columns) {
  const Tile tile{
      static_cast<const uint32_t*>(from), static_cast<uint32_t*>(to), columns.size, rows.size, columns.from, rows.to};
  if (transpose_squares(tile) || transpose_quads(tile) || transpose_colours(tile)) return;
  for (int64_t i = 0; i < tile.length; ++i) {
    for (int64_t j = 0; j < tile.lines; ++j) tile.to[i * tile.to_pitch + j] = tile.from[j * tile.from_pitch + i];
  }
}

TileFunction chosen_transposing_tile() { return transpose_tile; }

}  // namespace regraft::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace regraft::cpu {

HWY_EXPORT(chosen_transposing_tile);
TileFunction transposing_tile() { return HWY_DYNAMIC_DISPATCH(chosen_transposing_tile)(); }

}  // namespace regraft::cpu
#endif
