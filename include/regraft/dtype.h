#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>

namespace regraft {

/// An element type. `string` and `unknown` describe tensors in a file; no Array holds them.
enum class DType : uint8_t {
  unknown,
  boolean,
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64,
  float16,
  bfloat16,
  float32,
  float64,
  // The storage types of quantised models, named as in ml_dtypes. They can be moved and cast, and take a byte each.
  float8_e4m3fn,
  float8_e4m3fnuz,
  float8_e5m2,
  float8_e5m2fnuz,
  float8_e8m0fnu,
  float6_e2m3fn,
  float6_e3m2fn,
  float4_e2m1fn,
  int4,
  uint4,
  int2,
  uint2,
  string,
};

/// NumPy's name for the type, such as "float32" or "bool".
std::string to_string(DType dtype);
DType parse_dtype(std::string_view name);

/// Bytes per element.
size_t size_of(DType dtype);

constexpr bool is_float(DType dtype) { return dtype >= DType::float16 && dtype <= DType::float64; }
constexpr bool is_integer(DType dtype) { return dtype >= DType::int8 && dtype <= DType::uint64; }
constexpr bool is_unsigned(DType dtype) { return dtype >= DType::uint8 && dtype <= DType::uint64; }
constexpr bool is_storage(DType dtype) { return dtype > DType::float64 && dtype < DType::string; }
constexpr bool is_numeric(DType dtype) { return is_float(dtype) || is_integer(dtype); }

template <class T>
constexpr DType dtype_of() {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) <= 8);
  if constexpr (std::is_same_v<T, bool>) {
    return DType::boolean;
  } else if constexpr (std::is_floating_point_v<T>) {
    return sizeof(T) == 4 ? DType::float32 : DType::float64;
  } else {
    constexpr DType narrowest = std::is_signed_v<T> ? DType::int8 : DType::uint8;
    return static_cast<DType>(static_cast<int>(narrowest) + (sizeof(T) > 1) + (sizeof(T) > 2) + (sizeof(T) > 4));
  }
}

}  // namespace regraft
