#include "array/convert.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "array/dispatch.h"

// Every conversion goes through the widest type of its source's kind, so N dtypes cost O(N) loops and not N * N.
namespace regraft {
namespace {

/// A 16-bit float, described by the width of its fraction.
struct Narrow {
  int fraction_bits;

  int bias() const { return (1 << (14 - fraction_bits)) - 1; }
  int infinity() const { return 0x7fff >> fraction_bits << fraction_bits; }

  double decode(uint16_t bits) const {
    const int magnitude = bits & 0x7fff;
    const int exponent = magnitude >> fraction_bits;
    const int fraction = magnitude - (exponent << fraction_bits);
    double value = magnitude == infinity() ? INFINITY : NAN;
    if (magnitude < infinity()) {
      const int hidden = exponent > 0 ? 1 << fraction_bits : 0;
      value = std::ldexp(hidden + fraction, std::max(exponent, 1) - bias() - fraction_bits);
    }
    return bits == magnitude ? value : -value;
  }

  /// Rounds to nearest, ties to even.
  uint16_t encode(double value) const {
    const int sign = std::signbit(value) ? 0x8000 : 0;
    if (std::isnan(value)) return sign | infinity() | 1 << (fraction_bits - 1);
    if (std::isinf(value)) return sign | infinity();
    const int exponent = std::max(value == 0 ? 1 - bias() : std::ilogb(value), 1 - bias());
    const auto scaled = static_cast<int>(std::nearbyint(std::ldexp(std::abs(value), fraction_bits - exponent)));
    // The hidden bit of `scaled` carries into the exponent field.
    return sign | std::min(((exponent + bias() - 1) << fraction_bits) + scaled, infinity());
  }
};

bool is_narrow(DType dtype) { return is_float(dtype) && size_of(dtype) == 2; }
Narrow narrow(DType dtype) { return {dtype == DType::float16 ? 10 : 7}; }

template <class To, class Wide>
To narrowed(Wide value) {
  if constexpr (std::is_floating_point_v<Wide> && std::is_integral_v<To>) {
    using Limits = std::numeric_limits<To>;
    if (std::isnan(value)) return 0;
    if (value <= static_cast<Wide>(Limits::min())) return Limits::min();
    if (value >= static_cast<Wide>(Limits::max())) return Limits::max();
  }
  return static_cast<To>(value);
}

template <class Wide>
void store(const Wide* from, void* to, DType dtype, int64_t count) {
  if (dtype == DType::boolean) {
    std::transform(from, from + count, static_cast<uint8_t*>(to), [](Wide x) { return x != 0; });
  } else if (is_narrow(dtype)) {
    std::transform(from, from + count, static_cast<uint16_t*>(to),
                   [format = narrow(dtype)](Wide x) { return format.encode(static_cast<double>(x)); });
  } else {
    dispatch_number(dtype, [&]<class T>(T) {
      std::transform(from, from + count, static_cast<T*>(to), [](Wide x) { return narrowed<T>(x); });
    });
  }
}

constexpr int64_t kChunk = 256;

void convert_chunk(const void* from, DType from_dtype, void* to, DType to_dtype, int64_t count) {
  if (is_narrow(from_dtype)) {
    double wide[kChunk];
    const auto* bits = static_cast<const uint16_t*>(from);
    std::transform(bits, bits + count, wide, [format = narrow(from_dtype)](uint16_t x) { return format.decode(x); });
    return store(wide, to, to_dtype, count);
  }
  dispatch_number(from_dtype, [&]<class T>(T) {
    using Integer = std::conditional_t<std::is_same_v<T, uint64_t>, uint64_t, int64_t>;
    std::conditional_t<std::is_floating_point_v<T>, double, Integer> wide[kChunk];
    std::copy_n(static_cast<const T*>(from), count, wide);
    store(wide, to, to_dtype, count);
  });
}

}  // namespace

void convert(const void* from, DType from_dtype, void* to, DType to_dtype, int64_t count) {
  for (int64_t done = 0; done < count; done += kChunk) {
    convert_chunk(static_cast<const std::byte*>(from) + done * size_of(from_dtype), from_dtype,
                  static_cast<std::byte*>(to) + done * size_of(to_dtype), to_dtype, std::min(kChunk, count - done));
  }
}

}  // namespace regraft
