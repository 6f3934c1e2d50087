#include "array/convert.h"

#include <algorithm>

#include "array/dispatch.h"
#include "array/narrow_dtypes.h"

// Every conversion goes through the widest type of its source's kind, so N dtypes cost O(N) loops and not N * N.
namespace regraft {
namespace {

constexpr int64_t kChunk = 256;

template <class To, class Wide>
To narrowed(Wide value) {
  if constexpr (std::is_floating_point_v<Wide> && std::is_integral_v<To>) return saturating_cast<Wide, To>(value);
  return static_cast<To>(value);
}

template <class Wide>
void store(const Wide* from, void* to, DType dtype, int64_t count) {
  if (dtype == DType::boolean) {
    std::transform(from, from + count, static_cast<uint8_t*>(to), [](Wide x) { return x != 0; });
  } else if (std::is_integral_v<Wide> && is_storage_integer(dtype)) {
    const uint64_t low_bits = (1U << bit_width(dtype)) - 1;
    std::transform(from, from + count, static_cast<uint8_t*>(to),
                   [&](Wide x) { return static_cast<uint64_t>(x) & low_bits; });
  } else if (is_narrow(dtype)) {
    double wide[kChunk];
    std::copy_n(from, count, wide);
    encode_narrow(wide, to, dtype, count);
  } else {
    dispatch_number(dtype, [&]<class T>(T) {
      std::transform(from, from + count, static_cast<T*>(to), [](Wide x) { return narrowed<T>(x); });
    });
  }
}

void convert_chunk(const void* from, DType from_dtype, void* to, DType to_dtype, int64_t count) {
  if (is_narrow(from_dtype)) {
    double wide[kChunk];
    decode_narrow(from, from_dtype, wide, count);
    if (!is_storage_integer(from_dtype)) return store(wide, to, to_dtype, count);
    int64_t whole[kChunk];
    std::copy_n(wide, count, whole);
    return store(whole, to, to_dtype, count);
  }
  dispatch_number(from_dtype, [&]<class T>(T) {
    if (to_dtype == DType::float32) {
      std::copy_n(static_cast<const T*>(from), count, static_cast<float*>(to));
      return;
    }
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
