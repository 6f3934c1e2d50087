#pragma once

#include <cstdint>

#include "regraft/dtype.h"

// The dtypes that C++ has no type for: the 16-bit floats and the storage types.
namespace regraft {

constexpr bool is_storage_integer(DType dtype) { return dtype >= DType::int4 && dtype <= DType::uint2; }
constexpr bool is_narrow(DType dtype) {
  return dtype == DType::float16 || dtype == DType::bfloat16 || is_storage(dtype);
}

/// The bits of an element that count. Those of a storage type are the low ones of its byte.
int bit_width(DType dtype);

struct FiniteRange {
  double lowest;
  double highest;
};

/// For an integer or a narrow dtype.
FiniteRange limits_of(DType dtype);

void decode_narrow(const void* from, DType dtype, double* to, int64_t count);
/// Floats round to nearest, ties to even. One that is too large becomes infinity, or failing that NaN, or failing that
/// the largest. Integers are truncated, and saturate.
void encode_narrow(const double* from, void* to, DType dtype, int64_t count);

}  // namespace regraft
