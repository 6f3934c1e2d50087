#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>

#pragma GCC visibility push(default)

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
  complex64,
  complex128,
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
constexpr bool is_storage(DType dtype) { return dtype > DType::float64 && dtype <= DType::uint2; }
constexpr bool is_complex(DType dtype) { return dtype == DType::complex64 || dtype == DType::complex128; }
/// A float or a complex number: what can have a gradient.
constexpr bool is_inexact(DType dtype) { return is_float(dtype) || is_complex(dtype); }
constexpr bool is_numeric(DType dtype) { return is_inexact(dtype) || is_integer(dtype); }

/// The dtype of the real part, and the narrowest complex dtype that holds this one's floats.
constexpr DType real_dtype(DType dtype) {
  return dtype == DType::complex64 ? DType::float32 : dtype == DType::complex128 ? DType::float64 : dtype;
}
constexpr DType complex_dtype(DType dtype) {
  return real_dtype(dtype) == DType::float64 ? DType::complex128 : DType::complex64;
}

/// An arithmetic type or a `std::complex`, whose header is too heavy to include for its name.
template <class T>
concept Scalar = std::is_arithmetic_v<T> || requires(const T& z) {
  T(z.real(), z.imag());
};

template <Scalar T>
constexpr DType dtype_of() {
  static_assert(!std::is_same_v<T, long double>);
  if constexpr (!std::is_arithmetic_v<T>) {
    return complex_dtype(dtype_of<typename T::value_type>());
  } else if constexpr (std::is_same_v<T, bool>) {
    return DType::boolean;
  } else if constexpr (std::is_floating_point_v<T>) {
    return sizeof(T) == 4 ? DType::float32 : DType::float64;
  } else {
    constexpr DType narrowest = std::is_signed_v<T> ? DType::int8 : DType::uint8;
    return static_cast<DType>(static_cast<int>(narrowest) + (sizeof(T) > 1) + (sizeof(T) > 2) + (sizeof(T) > 4));
  }
}

}  // namespace regraft

#pragma GCC visibility pop
