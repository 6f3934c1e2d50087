#include "backends/cpu/conv/winograd/transforms.h"

#include <algorithm>
#include <bit>
#include <numeric>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/conv/winograd/transforms.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/epilogue-inl.h"

HWY_BEFORE_NAMESPACE();
namespace regraft::cpu::winograd::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::CappedTag<float, 2 * kBlock> kTag;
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

template <int From, int To>
using Transform = void (&)(const V (&)[From], V (&)[To]);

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
template <int From, int To, Transform<From, To> transform, class Load, class Store>
HWY_INLINE void transform_2d(const Load& load, const Store& store) {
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

/// The bits of a float's size. Their order is that of the sizes, with NaN on top.
constexpr hn::RebindToSigned<decltype(kTag)> kSizes;
using Size = hn::Vec<decltype(kSizes)>;

HWY_INLINE Size size_of(V x) { return hn::BitCast(kSizes, hn::Abs(x)); }

/// Transforms points back, and tells which results are cancelled.
template <int Side, Transform<6, Side> transform>
struct InverseTransform {
  HWY_INLINE InverseTransform(const float* points, int64_t point_stride) {
    Size most = hn::Zero(kSizes);
    transform_2d<6, Side, transform>(
        [&](int row, int column) HWY_ATTR {
          const V point = hn::LoadU(kTag, points + (6 * row + column) * point_stride);
          most = hn::Max(most, size_of(point));
          return point;
        },
        [&](int row, int column, V value) HWY_ATTR { results[Side * row + column] = value; });
    largest = most;
  }

  /// Also false for points so large that the transform may overflow.
  HWY_INLINE bool is_finite() const {
    return hn::AllTrue(kSizes, hn::Lt(largest, hn::Set(kSizes, std::bit_cast<int32_t>(0x1p120F))));
  }

  /// The rounding of sums over 512 channels stays below 2^-18 of the largest point.
  HWY_INLINE auto is_cancelled(Size size) const { return hn::Lt(size, hn::Sub(largest, hn::Set(kSizes, 16 << 23))); }

  V results[Side * Side];
  Size largest;
};

using Tile = InverseTransform<kSide, points_to_tile>;

/// One vector of channels of one tile.
struct Place {
  int64_t tile;
  int64_t image;
  /// The tile's first pixel.
  int64_t row;
  int64_t column;
  int64_t channel;
  /// Its first lanes, if the channels leave only half a vector, are those of the one before.
  int64_t repeated;
  /// Where its first point lies.
  int64_t point;
};

/// Takes a cache line of channels through all tiles, so that few rows of the images are being read at a time.
template <class Body>
HWY_INLINE void for_each_place(const Geometry& geometry, int64_t channels, Tiles tiles, int64_t row_stride,
                               const Body& body) {
  constexpr int64_t kLine = 16;
  const int64_t rows = geometry.tile_rows;
  const int64_t columns = geometry.tile_columns;
  for (int64_t first = 0; first < channels; first += kLine) {
    int64_t image = tiles.first / columns / rows;
    int64_t row = tiles.first / columns % rows;
    int64_t column = tiles.first % columns;
    for (int64_t tile = 0; tile < tiles.count; ++tile) {
      for (int64_t next = first; next < std::min(first + kLine, channels); next += kLanes) {
        const int64_t channel = kLanes > kBlock ? std::min(next, channels - kLanes) : next;
        body(Place{tiles.first + tile, image, row * kSide, column * kSide, channel, next - channel,
                   tile * row_stride + channel});
      }
      if (++column < columns) continue;
      column = 0;
      if (++row < rows) continue;
      row = 0;
      ++image;
    }
  }
}

/// Fetches the pixels of the tile `rows` below, which the processor would not see coming among so many streams.
HWY_INLINE void prefetch_tile(const float* corner, const Images& images, int64_t rows) {
  for (int64_t row = rows; row < rows + kSide; ++row) {
    for (int64_t column = 0; column < kSide; ++column) {
      __builtin_prefetch(corner + (row * images.width + column) * images.channels, 0, 2);
    }
  }
}

template <int Side, Transform<Side, 6> transform>
HWY_INLINE void transform_images(const Geometry& geometry, const float* data, const Images images, Tiles tiles,
                                 int64_t top, int64_t left, const Spectrum to) {
  for_each_place(geometry, images.channels, tiles, to.row_stride, [&](const Place& place) HWY_ATTR {
    const int64_t y = place.row - top;
    const int64_t x = place.column - left;
    const float* corner = data + images.offset(place.image, y * images.width + x, place.channel);
    int64_t row_stride = images.width * images.channels;
    int64_t pixel_stride = images.channels;
    prefetch_tile(corner, images, Side);
    float padded[Side][Side][kLanes];
    if (y < 0 || x < 0 || y + Side > images.height || x + Side > images.width) {
      for (int row = 0; row < Side; ++row) {
        for (int column = 0; column < Side; ++column) {
          const bool inside = images.contains(y + row, x + column);
          hn::StoreU(inside ? hn::LoadU(kTag, corner + row * row_stride + column * pixel_stride) : hn::Zero(kTag), kTag,
                     padded[row][column]);
        }
      }
      corner = padded[0][0];
      row_stride = Side * kLanes;
      pixel_stride = kLanes;
    }
    float* points = to.data + place.point;
    transform_2d<Side, 6, transform>(
        [=](int row, int column)
            HWY_ATTR { return hn::LoadU(kTag, corner + row * row_stride + column * pixel_stride); },
        [=](int row, int column, V value)
            HWY_ATTR { hn::StoreU(value, kTag, points + (6 * row + column) * to.point_stride); });
  });
}

void transform_input(const Geometry& geometry, const float* x, Tiles tiles, const Spectrum& to) {
  transform_images<6, window_to_points>(geometry, x, geometry.in, tiles, geometry.top, geometry.left, to);
}

void transform_output_grad(const Geometry& geometry, const float* y, Tiles tiles, const Spectrum& to) {
  transform_images<kSide, tile_to_points>(geometry, y, geometry.out, tiles, 0, 0, to);
}

/// Gives the cancelled results their direct sums, unless there are more of them than chance explains.
HWY_NOINLINE bool resolve(Tile& tile, unsigned pixels, const Place& place, const Geometry& geometry,
                          const Operands& operands) {
  constexpr size_t kMostByChance = 2;
  size_t cancelled = 0;
  for (; pixels != 0; pixels &= pixels - 1) {
    const int pixel = std::countr_zero(pixels);
    const auto is_cancelled = tile.is_cancelled(size_of(tile.results[pixel]));
    if (hn::AllFalse(kSizes, is_cancelled)) continue;
    if ((cancelled += hn::CountTrue(kSizes, is_cancelled)) > kMostByChance) return false;
    float results[kLanes];
    int32_t flags[kLanes];
    hn::StoreU(tile.results[pixel], kTag, results);
    hn::StoreU(hn::VecFromMask(kSizes, is_cancelled), kSizes, flags);
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      if (flags[lane] == 0) continue;
      results[lane] = sum_directly(geometry, operands, place.image, place.row + pixel / kSide,
                                   place.column + pixel % kSide, place.channel + lane);
    }
    tile.results[pixel] = hn::LoadU(kTag, results);
  }
  return true;
}

void transform_output(const Geometry& geometry, const Spectrum from, Tiles tiles, TilePlan* plans,
                      const Operands& operands) {
  const Images images = geometry.out;
  const EpilogueArgs epilogue = operands.epilogue;
  float* const y = operands.y;
  for_each_place(geometry, images.channels, tiles, from.row_stride, [&](const Place& place) HWY_ATTR {
    TilePlan& plan = plans[place.tile];
    const unsigned pixels = plan.unique;
    if (pixels == 0 || place.channel + place.repeated >= plan.direct_from) return;
    const int64_t corner = images.offset(place.image, place.row * images.width + place.column, place.channel);
    for (const float* array : {epilogue.addend, epilogue.relu_mask, static_cast<const float*>(y)}) {
      if (array) prefetch_tile(array + corner, images, kSide);
    }
    Tile tile(from.data + place.point, from.point_stride);
    Size smallest = tile.largest;
#pragma GCC unroll 16
    for (int pixel = 0; pixel < kSide * kSide; ++pixel) {
      if ((pixels >> pixel & 1) != 0) smallest = hn::Min(smallest, size_of(tile.results[pixel]));
    }
    // Nothing is stored before this is known, since the result may overwrite the operands of the epilogue.
    const bool is_clear = hn::AllFalse(kSizes, tile.is_cancelled(smallest));
    if (!tile.is_finite() || (!is_clear && !resolve(tile, pixels, place, geometry, operands))) {
      plan.direct_from = static_cast<int32_t>(place.channel + place.repeated);
      return;
    }
    const V bias = epilogue.bias ? hn::LoadU(kTag, epilogue.bias + place.channel) : hn::Zero(kTag);
#pragma GCC unroll 16
    for (int pixel = 0; pixel < kSide * kSide; ++pixel) {
      if ((pixels >> pixel & 1) == 0) continue;
      const int64_t at = corner + (pixel / kSide * images.width + pixel % kSide) * images.channels;
      const V results = cpu::HWY_NAMESPACE::apply_epilogue(kTag, hn::Add(tile.results[pixel], bias), epilogue, at);
      if (place.repeated == 0) {
        hn::StoreU(results, kTag, y + at);
      } else {
        hn::BlendedStore(results, hn::Not(hn::FirstN(kTag, kBlock)), kTag, y + at);
      }
    }
  });
}

void store_pixel(const float* sums, int64_t first_channel, const Images images, int64_t offset,
                 const EpilogueArgs epilogue, float* y) {
  const hn::CappedTag<float, kBlock> d;
  for (int64_t channel = first_channel; channel < images.channels; channel += std::min(kLanes, kBlock)) {
    const auto bias = epilogue.bias ? hn::LoadU(d, epilogue.bias + channel) : hn::Zero(d);
    const auto sum = hn::Add(hn::LoadU(d, sums + channel), bias);
    const int64_t at = offset + images.offset(0, 0, channel);
    hn::StoreU(cpu::HWY_NAMESPACE::apply_epilogue(d, sum, epilogue, at), d, y + at);
  }
}

void transform_filter(const float* taps, int64_t tap_stride, int64_t count, float* points, int64_t point_stride) {
  for (int64_t i = 0; i < count; i += kLanes) {
    transform_2d<3, 6, kernel_to_points>(
        [=](int row, int column) HWY_ATTR { return hn::LoadU(kTag, taps + (3 * row + column) * tap_stride + i); },
        [=](int row, int column, V value)
            HWY_ATTR { hn::StoreU(value, kTag, points + (6 * row + column) * point_stride + i); });
  }
}

KernelBlock transform_filter_grad(const float* points, int64_t point_stride, int64_t count) {
  KernelBlock block;
  block.is_finite = true;
  // The processor cannot follow so many streams.
  constexpr int64_t kAhead = 64;
  for (int64_t point = 0; point < kPoints; ++point) __builtin_prefetch(points + point * point_stride + kAhead, 0, 2);
  for (int64_t i = 0; i < count; i += kLanes) {
    const InverseTransform<3, points_to_kernel> kernels(points + i, point_stride);
    Size cancelled = hn::Zero(kSizes);
    for (int tap = 0; tap < kTaps; ++tap) {
      const V sums = kernels.results[tap];
      hn::StoreU(sums, kTag, block.taps[tap] + i);
      cancelled = hn::Or(cancelled, hn::IfThenElseZero(kernels.is_cancelled(size_of(sums)), hn::Set(kSizes, 1 << tap)));
    }
    hn::StoreU(cancelled, kSizes, block.cancelled + i);
    block.is_finite &= kernels.is_finite();
  }
  return block;
}

void multiply_vectors(const Spectrum& spectrum, int64_t tiles, const float* panels, int64_t point_stride) {
  for (int64_t point = 0; point < kPoints; ++point, panels += point_stride) {
    float* rows = spectrum.data + point * spectrum.point_stride;
    for (int64_t tile = 0; tile < tiles; tile += kTilesTogether, rows += kTilesTogether * kLanes) {
      V sums[kTilesTogether];
      for (V& sum : sums) sum = hn::Zero(kTag);
#pragma GCC unroll 4
      for (int k = 0; k < kLanes; ++k) {
        const V weights = hn::LoadU(kTag, panels + k * 2 * kLanes);
#pragma GCC unroll 12
        for (int row = 0; row < kTilesTogether; ++row) sums[row] = plus(sums[row], rows[row * kLanes + k], weights);
      }
#pragma GCC unroll 12
      for (int row = 0; row < kTilesTogether; ++row) hn::StoreU(sums[row], kTag, rows + row * kLanes);
    }
  }
}

constexpr Transforms kTable{transform_input,  transform_output,      transform_output_grad,
                            transform_filter, transform_filter_grad, multiply_vectors,
                            store_pixel};
const Transforms* table() { return &kTable; }

}  // namespace
}  // namespace regraft::cpu::winograd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace regraft::cpu::winograd {

// Inlined, it would take on fused multiply-adds, in which equal terms of opposite sign do not cancel.
HWY_NOINLINE float sum_directly(const Geometry& geometry, const Operands& operands, int64_t image, int64_t row,
                                int64_t column, int64_t output) {
  const int64_t kernel_stride = geometry.weight(output, 1, 0) - geometry.weight(output, 0, 0);
  float sums[kBlock] = {};
  for (int64_t first = 0; first < geometry.in.channels; first += kBlock) {
    for (int64_t tap = 0; tap < kTaps; ++tap) {
      const int64_t source = geometry.source(row, column, tap);
      if (source < 0) continue;
      const float* x = operands.x + geometry.in.offset(image, source, first);
      const float* weights = operands.weights + geometry.weight(output, first, tap);
      for (int64_t lane = 0; lane < kBlock; ++lane) sums[lane] += x[lane] * weights[lane * kernel_stride];
    }
  }
  return std::accumulate(sums, sums + kBlock, 0.0F);
}

HWY_EXPORT(table);

const Transforms* transforms() { return HWY_DYNAMIC_DISPATCH(table)(); }

}  // namespace regraft::cpu::winograd
#endif
