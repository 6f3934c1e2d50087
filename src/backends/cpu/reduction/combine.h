#pragma once

#include <limits>
#include <type_traits>

#include "array/dispatch.h"

// The ways in which reductions, scans and scatters merge two elements. Integers wrap around, and NaN wins.
namespace regraft::cpu {

struct Add {
  template <class T>
  static constexpr T kIdentity = 0;

  template <class T>
  static T apply(T a, T b) {
    if constexpr (std::is_integral_v<T>) return static_cast<T>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
    return a + b;
  }
};

struct Multiply {
  template <class T>
  static constexpr T kIdentity = 1;

  template <class T>
  static T apply(T a, T b) {
    if constexpr (std::is_integral_v<T>) return static_cast<T>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
    return a * b;
  }
};

template <class T>
bool is_nan(T x) {
  if constexpr (std::is_floating_point_v<T>) return __builtin_isnan(x);
  return false;
}

struct Maximum {
  template <class T, class Limits = std::numeric_limits<T>>
  static constexpr T kIdentity = Limits::has_infinity ? -Limits::infinity() : Limits::lowest();

  template <class T>
  static T apply(T a, T b) {
    return a > b || is_nan(a) ? a : b;
  }
};

struct Minimum {
  template <class T, class Limits = std::numeric_limits<T>>
  static constexpr T kIdentity = Limits::has_infinity ? Limits::infinity() : Limits::max();

  template <class T>
  static T apply(T a, T b) {
    return a < b || is_nan(a) ? a : b;
  }
};

/// Calls `body(Op{}, T{})`. On booleans, a sum is "or" and a product is "and".
template <class Op, class Body>
decltype(auto) dispatch_combine(DType dtype, Body&& body) {
  const auto with_op = [&](auto element) { return body(Op{}, element); };
  if constexpr (std::is_same_v<Op, Add>) {
    return dtype == DType::boolean ? body(Maximum{}, uint8_t{}) : dispatch_arithmetic(dtype, with_op);
  } else if constexpr (std::is_same_v<Op, Multiply>) {
    return dispatch_arithmetic(dtype, with_op);
  } else {
    return dispatch_number(dtype, with_op);
  }
}

}  // namespace regraft::cpu
