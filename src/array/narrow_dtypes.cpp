#include "array/narrow_dtypes.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "regraft/message.h"

namespace regraft {
namespace {

/// Which patterns of bits are not numbers.
enum class Specials : uint8_t {
  /// The highest exponent holds infinity and the NaNs.
  ieee,
  /// The highest magnitude is NaN.
  top_is_nan,
  negative_zero_is_nan,
  none,
};

// These two stand for ldexp and ilogb, which are calls, and would take most of the time.
double power_of_two(int exponent) { return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52U); }
int exponent_of(double value) { return static_cast<int>(std::bit_cast<uint64_t>(std::abs(value)) >> 52U) - 1023; }

/// A sign, an exponent and a fraction.
struct SmallFloat {
  int bits;
  int fraction_bits;
  int bias;
  Specials specials;

  int sign_bit() const { return 1 << (bits - 1); }

  /// The bits of the largest finite number.
  int largest() const {
    if (specials == Specials::ieee) return sign_bit() - (1 << fraction_bits) - 1;
    return sign_bit() - (specials == Specials::top_is_nan ? 2 : 1);
  }

  double decode(int code) const {
    const int magnitude = code & (sign_bit() - 1);
    const bool negative = (code & sign_bit()) != 0;
    if (specials == Specials::negative_zero_is_nan && negative && magnitude == 0) return NAN;
    double value = specials == Specials::ieee && magnitude == largest() + 1 ? INFINITY : NAN;
    if (magnitude <= largest()) {
      const int exponent = std::max(magnitude >> fraction_bits, 1);
      // What is left of the exponent field is the hidden bit.
      value = (magnitude - ((exponent - 1) << fraction_bits)) * power_of_two(exponent - bias - fraction_bits);
    }
    return std::copysign(value, negative ? -1.0 : 1.0);
  }

  int encode(double value) const {
    const int sign = std::signbit(value) ? sign_bit() : 0;
    int magnitude = largest() + 1;
    if (std::isfinite(value)) {
      const int exponent = std::max(exponent_of(value), 1 - bias);
      const auto scaled = static_cast<int>(std::rint(std::abs(value) * power_of_two(fraction_bits - exponent)));
      // The hidden bit of `scaled` carries into the exponent field.
      magnitude = std::min(((exponent + bias - 1) << fraction_bits) + scaled, magnitude);
    }
    switch (specials) {
      case Specials::ieee: return sign | magnitude | (std::isnan(value) ? 1 << (fraction_bits - 1) : 0);
      case Specials::top_is_nan: return sign | magnitude;
      case Specials::negative_zero_is_nan:
        return magnitude == 0 ? 0 : magnitude > largest() ? sign_bit() : sign | magnitude;
      default: return std::isnan(value) ? sign_bit() : sign | std::min(magnitude, largest());
    }
  }
};

/// Only an exponent: no sign and no zero.
struct PowerOfTwo {
  static constexpr int bits = 8;
  static constexpr int kBias = 127;
  static constexpr int kNan = 255;

  static double decode(int code) { return code == kNan ? NAN : std::ldexp(1.0, code - kBias); }

  static int encode(double value) {
    if (value <= 0 || !std::isfinite(value)) return kNan;
    const int below = std::ilogb(value);
    return std::clamp(below + (value >= std::ldexp(1.5, below) ? 1 : 0) + kBias, 0, kNan);
  }
};

struct SmallInteger {
  int bits;
  bool is_signed;

  int lowest() const { return is_signed ? -(1 << (bits - 1)) : 0; }
  int mask() const { return (1 << bits) - 1; }

  double decode(int code) const { return ((code - lowest()) & mask()) + lowest(); }

  int encode(double value) const {
    return std::isnan(value) ? 0 : static_cast<int>(std::clamp<double>(value, lowest(), lowest() + mask())) & mask();
  }
};

template <class Body>
decltype(auto) dispatch_narrow(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::float16: return body(SmallFloat{16, 10, 15, Specials::ieee});
    case DType::bfloat16: return body(SmallFloat{16, 7, 127, Specials::ieee});
    case DType::float8_e4m3fn: return body(SmallFloat{8, 3, 7, Specials::top_is_nan});
    case DType::float8_e4m3fnuz: return body(SmallFloat{8, 3, 8, Specials::negative_zero_is_nan});
    case DType::float8_e5m2: return body(SmallFloat{8, 2, 15, Specials::ieee});
    case DType::float8_e5m2fnuz: return body(SmallFloat{8, 2, 16, Specials::negative_zero_is_nan});
    case DType::float8_e8m0fnu: return body(PowerOfTwo{});
    case DType::float6_e2m3fn: return body(SmallFloat{6, 3, 1, Specials::none});
    case DType::float6_e3m2fn: return body(SmallFloat{6, 2, 3, Specials::none});
    case DType::float4_e2m1fn: return body(SmallFloat{4, 1, 1, Specials::none});
    case DType::int4: return body(SmallInteger{4, true});
    case DType::uint4: return body(SmallInteger{4, false});
    case DType::int2: return body(SmallInteger{2, true});
    case DType::uint2: return body(SmallInteger{2, false});
    default: unsupported("the dtype {} is not supported here", dtype);
  }
}

FiniteRange integer_limits(int bits, bool is_signed) {
  const double lowest = is_signed ? -std::ldexp(1.0, bits - 1) : 0;
  return {lowest, lowest + std::ldexp(1.0, bits) - 1};
}

FiniteRange limits_of(const SmallInteger& format) { return integer_limits(format.bits, format.is_signed); }
FiniteRange limits_of(const PowerOfTwo&) { return {PowerOfTwo::decode(0), PowerOfTwo::decode(PowerOfTwo::kNan - 1)}; }
FiniteRange limits_of(const SmallFloat& format) {
  return {-format.decode(format.largest()), format.decode(format.largest())};
}

}  // namespace

int bit_width(DType dtype) {
  if (!is_narrow(dtype)) return 8 * static_cast<int>(size_of(dtype));
  return dispatch_narrow(dtype, [](const auto& format) -> int { return format.bits; });
}

FiniteRange limits_of(DType dtype) {
  if (is_integer(dtype)) return integer_limits(bit_width(dtype), !is_unsigned(dtype));
  return dispatch_narrow(dtype, [](const auto& format) { return limits_of(format); });
}

void decode_narrow(const void* from, DType dtype, double* to, int64_t count) {
  dispatch_narrow(dtype, [&](const auto& format) {
    for (int64_t i = 0; i < count; ++i) {
      to[i] =
          format.decode(format.bits > 8 ? static_cast<const uint16_t*>(from)[i] : static_cast<const uint8_t*>(from)[i]);
    }
  });
}

void encode_narrow(const double* from, void* to, DType dtype, int64_t count) {
  dispatch_narrow(dtype, [&](const auto& format) {
    const auto encode = [&](double value) { return format.encode(value); };
    if (format.bits > 8) {
      std::transform(from, from + count, static_cast<uint16_t*>(to), encode);
    } else {
      std::transform(from, from + count, static_cast<uint8_t*>(to), encode);
    }
  });
}

}  // namespace regraft
