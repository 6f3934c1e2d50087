#include "cpu/winograd_transforms.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/winograd_transforms.cpp"
#include <hwy/foreach_target.h>

#include "cpu/finish-inl.h"

HWY_BEFORE_NAMESPACE();
namespace regraft::cpu::winograd::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::CappedTag<float, kBlock> kTag;
constexpr int64_t kLanes = hn::MaxLanes(kTag);
using V = hn::Vec<decltype(kTag)>;

constexpr float kA = 0.625F;
constexpr float kB = 1.5F;
constexpr float kAA = kA * kA;
constexpr float kBB = kB * kB;
// The Lagrange weights of the points 0, +-a and +-b.
constexpr float kAtZero = 1 / (kAA * kBB);
constexpr float kAtA = 1 / (2 * kAA * (kAA - kBB));
constexpr float kAtB = 1 / (2 * kBB * (kBB - kAA));

/// x + factor * y
HWY_INLINE V plus(V x, float factor, V y) { return hn::MulAdd(hn::Set(kTag, factor), y, x); }
HWY_INLINE V times(float factor, V x) { return hn::Mul(hn::Set(kTag, factor), x); }

// Each transform along one axis.

HWY_INLINE void window_to_points(const V (&d)[6], V (&p)[6]) {
  const V even_a = plus(d[4], -kBB, d[2]);
  const V odd_a = plus(d[3], -kBB, d[1]);
  const V even_b = plus(d[4], -kAA, d[2]);
  const V odd_b = plus(d[3], -kAA, d[1]);
  p[0] = plus(even_a, -kAA, plus(d[2], -kBB, d[0]));
  p[1] = plus(even_a, kA, odd_a);
  p[2] = plus(even_a, -kA, odd_a);
  p[3] = plus(even_b, kB, odd_b);
  p[4] = plus(even_b, -kB, odd_b);
  p[5] = plus(plus(d[5], -kBB, d[3]), -kAA, odd_a);
}

HWY_INLINE void points_to_tile(const V (&p)[6], V (&y)[4]) {
  const V even_a = hn::Add(p[1], p[2]);
  const V odd_a = hn::Sub(p[1], p[2]);
  const V even_b = hn::Add(p[3], p[4]);
  const V odd_b = hn::Sub(p[3], p[4]);
  y[0] = hn::Add(p[0], hn::Add(even_a, even_b));
  y[1] = plus(times(kA, odd_a), kB, odd_b);
  y[2] = plus(times(kAA, even_a), kBB, even_b);
  y[3] = plus(plus(p[5], kA * kAA, odd_a), kB * kBB, odd_b);
}

HWY_INLINE void tile_to_points(const V (&y)[4], V (&p)[6]) {
  const V even_a = plus(y[0], kAA, y[2]);
  const V odd_a = plus(y[1], kAA, y[3]);
  const V even_b = plus(y[0], kBB, y[2]);
  const V odd_b = plus(y[1], kBB, y[3]);
  p[0] = y[0];
  p[1] = plus(even_a, kA, odd_a);
  p[2] = plus(even_a, -kA, odd_a);
  p[3] = plus(even_b, kB, odd_b);
  p[4] = plus(even_b, -kB, odd_b);
  p[5] = y[3];
}

HWY_INLINE void kernel_to_points(const V (&w)[3], V (&p)[6]) {
  const V even_a = times(kAtA, plus(w[0], kAA, w[2]));
  const V even_b = times(kAtB, plus(w[0], kBB, w[2]));
  p[0] = times(kAtZero, w[0]);
  p[1] = plus(even_a, kAtA * kA, w[1]);
  p[2] = plus(even_a, -kAtA * kA, w[1]);
  p[3] = plus(even_b, kAtB * kB, w[1]);
  p[4] = plus(even_b, -kAtB * kB, w[1]);
  p[5] = w[2];
}

HWY_INLINE void points_to_kernel(const V (&p)[6], V (&w)[3]) {
  const V even_a = times(kAtA, hn::Add(p[1], p[2]));
  const V even_b = times(kAtB, hn::Add(p[3], p[4]));
  w[0] = plus(hn::Add(even_a, even_b), kAtZero, p[0]);
  w[1] = plus(times(kAtA * kA, hn::Sub(p[1], p[2])), kAtB * kB, hn::Sub(p[3], p[4]));
  w[2] = plus(plus(p[5], kAA, even_a), kBB, even_b);
}

/// Applies a transform along both axes, from `load(row, column)` to `store(row, column, value)`.
template <int From, int To, class Load, class Store>
HWY_INLINE void both_ways(void (&transform)(const V (&)[From], V (&)[To]), const Load& load, const Store& store) {
  V halfway[To][From];
  V in[From];
  V out[To];
#pragma GCC unroll 1
  for (int row = 0; row < From; ++row) {
    for (int column = 0; column < From; ++column) in[column] = load(row, column);
    transform(in, out);
    for (int column = 0; column < To; ++column) halfway[column][row] = out[column];
  }
#pragma GCC unroll 1
  for (int column = 0; column < To; ++column) {
    transform(halfway[column], out);
    for (int row = 0; row < To; ++row) store(row, column, out[row]);
  }
}

/// One vector of channels of one tile.
struct Place {
  /// The tile's first pixel.
  int64_t row;
  int64_t column;
  /// Where its image starts, and where its first point lies.
  int64_t image;
  int64_t point;
  int64_t channel;
};

/// Takes a cache line of channels through all tiles, so that few rows of the images are being read at a time.
template <class Body>
HWY_INLINE void for_each_place(const Images& images, const Tiles& tiles, int64_t row_stride, const Body& body) {
  constexpr int64_t kLine = 16;
  for (int64_t first = 0; first < images.channels; first += kLine) {
    int64_t image = tiles.first / tiles.columns / tiles.rows;
    int64_t row = tiles.first / tiles.columns % tiles.rows;
    int64_t column = tiles.first % tiles.columns;
    for (int64_t tile = 0; tile < tiles.count; ++tile) {
      for (int64_t channel = first; channel < std::min(first + kLine, images.channels); channel += kLanes) {
        const int64_t start = image * images.channels * images.height * images.width +
                              channel / kBlock * images.block_stride + channel % kBlock;
        body(Place{row * kSide, column * kSide, start, tile * row_stride + channel, channel});
      }
      if (++column < tiles.columns) continue;
      column = 0;
      if (++row < tiles.rows) continue;
      row = 0;
      ++image;
    }
  }
}

/// Fetches the pixels of the tile `rows` below, which the processor would not see coming among so many streams.
HWY_INLINE void look_ahead(const float* corner, const Images& images, int64_t rows) {
  for (int64_t row = rows; row < rows + kSide; ++row) {
    for (int64_t column = 0; column < kSide; column += images.pixel_stride == kBlock ? 2 : 1) {
      __builtin_prefetch(corner + (row * images.width + column) * images.pixel_stride, 0, 2);
    }
  }
}

template <int Side>
HWY_INLINE void transform_images(void (&transform)(const V (&)[Side], V (&)[6]), const float* data, const Images images,
                                 const Tiles& tiles, int64_t top, int64_t left, const Spectrum to) {
  for_each_place(images, tiles, to.row_stride, [&](const Place& place) HWY_ATTR {
    const int64_t y = place.row - top;
    const int64_t x = place.column - left;
    const float* corner = data + place.image + (y * images.width + x) * images.pixel_stride;
    int64_t row_stride = images.width * images.pixel_stride;
    int64_t pixel_stride = images.pixel_stride;
    look_ahead(corner, images, Side);
    float padded[Side][Side][kLanes];
    if (y < 0 || x < 0 || y + Side > images.height || x + Side > images.width) {
      for (int row = 0; row < Side; ++row) {
        for (int column = 0; column < Side; ++column) {
          const bool inside = y + row >= 0 && y + row < images.height && x + column >= 0 && x + column < images.width;
          hn::StoreU(inside ? hn::LoadU(kTag, corner + row * row_stride + column * pixel_stride) : hn::Zero(kTag), kTag,
                     padded[row][column]);
        }
      }
      corner = padded[0][0];
      row_stride = Side * kLanes;
      pixel_stride = kLanes;
    }
    float* points = to.data + place.point;
    both_ways(
        transform,
        [=](int row, int column)
            HWY_ATTR { return hn::LoadU(kTag, corner + row * row_stride + column * pixel_stride); },
        [=](int row, int column, V value)
            HWY_ATTR { hn::StoreU(value, kTag, points + (6 * row + column) * to.point_stride); });
  });
}

void windows_in(const float* x, const Images& images, const Tiles& tiles, int64_t top, int64_t left,
                const Spectrum& to) {
  transform_images(window_to_points, x, images, tiles, top, left, to);
}

void tiles_in(const float* y, const Images& images, const Tiles& tiles, const Spectrum& to) {
  transform_images(tile_to_points, y, images, tiles, 0, 0, to);
}

void tiles_out(const Spectrum from, const Images images, const Tiles& tiles, const Finish finish, float* y) {
  for_each_place(images, tiles, from.row_stride, [&](const Place& place) HWY_ATTR {
    const float* points = from.data + place.point;
    const V bias = finish.bias ? hn::LoadU(kTag, finish.bias + place.channel) : hn::Zero(kTag);
    const int64_t corner = place.image + (place.row * images.width + place.column) * images.pixel_stride;
    const int64_t rows = images.height - place.row;
    const int64_t columns = images.width - place.column;
    for (const float* array : {finish.addend, finish.gate, static_cast<const float*>(y)}) {
      if (array) look_ahead(array + corner, images, kSide);
    }
    const auto store = [=](int row, int column, V value) HWY_ATTR {
      if (row >= rows || column >= columns) return;
      const int64_t at = corner + (row * images.width + column) * images.pixel_stride;
      hn::StoreU(cpu::HWY_NAMESPACE::finished(kTag, hn::Add(value, bias), finish, at), kTag, y + at);
    };
    both_ways(
        points_to_tile,
        [=](int row, int column) HWY_ATTR { return hn::LoadU(kTag, points + (6 * row + column) * from.point_stride); },
        store);
  });
}

template <int From, int To>
HWY_INLINE void transform_rows(void (&transform)(const V (&)[From], V (&)[To]), const float* from, int64_t from_stride,
                               int64_t count, float* to, int64_t to_stride) {
  for (int64_t i = 0; i < count; i += kLanes) {
    both_ways(
        transform,
        [=](int row, int column) HWY_ATTR { return hn::LoadU(kTag, from + (From * row + column) * from_stride + i); },
        [=](int row, int column, V value)
            HWY_ATTR { hn::StoreU(value, kTag, to + (To * row + column) * to_stride + i); });
  }
}

void kernels_in(const float* taps, int64_t tap_stride, int64_t count, float* points, int64_t point_stride) {
  transform_rows(kernel_to_points, taps, tap_stride, count, points, point_stride);
}

void kernels_out(const float* points, int64_t point_stride, int64_t count, float* taps, int64_t tap_stride) {
  transform_rows(points_to_kernel, points, point_stride, count, taps, tap_stride);
}

}  // namespace
}  // namespace regraft::cpu::winograd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace regraft::cpu::winograd {
namespace {

HWY_EXPORT(windows_in);
HWY_EXPORT(tiles_in);
HWY_EXPORT(tiles_out);
HWY_EXPORT(kernels_in);
HWY_EXPORT(kernels_out);

}  // namespace

void transform_windows(const float* x, const Images& images, const Tiles& tiles, int64_t top, int64_t left,
                       const Spectrum& to) {
  HWY_DYNAMIC_DISPATCH(windows_in)(x, images, tiles, top, left, to);
}

void transform_tiles(const float* y, const Images& images, const Tiles& tiles, const Spectrum& to) {
  HWY_DYNAMIC_DISPATCH(tiles_in)(y, images, tiles, to);
}

void restore_tiles(const Spectrum& from, const Images& images, const Tiles& tiles, const Finish& finish, float* y) {
  HWY_DYNAMIC_DISPATCH(tiles_out)(from, images, tiles, finish, y);
}

void transform_kernels(const float* taps, int64_t tap_stride, int64_t count, float* points, int64_t point_stride) {
  HWY_DYNAMIC_DISPATCH(kernels_in)(taps, tap_stride, count, points, point_stride);
}

void restore_kernels(const float* points, int64_t point_stride, int64_t count, float* taps, int64_t tap_stride) {
  HWY_DYNAMIC_DISPATCH(kernels_out)(points, point_stride, count, taps, tap_stride);
}

}  // namespace regraft::cpu::winograd
#endif
