#pragma once

#include <cstdint>

#include "regraft/message.h"

// From a run-time dtype to a C++ type. Each function calls `body(T{})`.
namespace regraft {

template <class Body>
decltype(auto) dispatch_float(DType dtype, Body&& body) {
  if (dtype == DType::float32) return body(float{});
  if (dtype == DType::float64) return body(double{});
  unsupported("the dtype {} is not supported here", dtype);
}

template <class Body>
decltype(auto) dispatch_integer(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::int8: return body(int8_t{});
    case DType::int16: return body(int16_t{});
    case DType::int32: return body(int32_t{});
    case DType::int64: return body(int64_t{});
    case DType::uint8: return body(uint8_t{});
    case DType::uint16: return body(uint16_t{});
    case DType::uint32: return body(uint32_t{});
    case DType::uint64: return body(uint64_t{});
    default: unsupported("the dtype {} is not supported here", dtype);
  }
}

/// Floats and integers. A bool is handled as the uint8 that stores it.
template <class Body>
decltype(auto) dispatch_number(DType dtype, Body&& body) {
  if (is_float(dtype)) return dispatch_float(dtype, body);
  return dispatch_integer(dtype == DType::boolean ? DType::uint8 : dtype, body);
}

/// An unsigned integer as wide as the dtype, for code that only moves elements.
template <class Body>
decltype(auto) dispatch_width(DType dtype, Body&& body) {
  switch (size_of(dtype)) {
    case 1: return body(uint8_t{});
    case 2: return body(uint16_t{});
    case 4: return body(uint32_t{});
    case 8: return body(uint64_t{});
    default: unsupported("the dtype {} is not supported here", dtype);
  }
}

/// For sums and products, whose bits do not depend on whether an integer is signed.
template <class Body>
decltype(auto) dispatch_arithmetic(DType dtype, Body&& body) {
  return is_float(dtype) ? dispatch_float(dtype, body) : dispatch_width(dtype, body);
}

}  // namespace regraft
