#include "regraft/array.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <complex>
#include <limits>
#include <numeric>

#include "regraft/error.h"

namespace regraft {
namespace {

using Doubles = std::vector<double>;
using Integers = std::vector<int64_t>;

uint16_t encode(double value, DType dtype) {
  return *static_cast<const uint16_t*>(Array::scalar(value).cast(dtype).data());
}
double decode(uint16_t bits, DType dtype) { return Array::view(&bits, dtype, {}).to_doubles()[0]; }

TEST(Array, ComplexNumbersArePairsAndNeverLoseAPart) {
  using Complex = std::complex<float>;
  const Array z(std::vector<Complex>{{1, 2}, {3, -4}});
  EXPECT_EQ(z.view_as_real(), Array(std::vector<float>{1, 2, 3, -4}, {2, 2}));
  EXPECT_EQ(z.view_as_real().view_as_complex().data(), z.data());
  EXPECT_EQ(z.cast(DType::complex128).values<std::complex<double>>()[1], std::complex<double>(3, -4));
  EXPECT_EQ(Array::scalar(5).cast(DType::complex64), Array::scalar(Complex(5, 0)));
  EXPECT_THROW(z.cast(DType::float32), Error);
  EXPECT_THROW(z.to_doubles(), Error);
  EXPECT_THROW(Array(Doubles{1, 2, 3}).view_as_complex(), Error);
}

TEST(Array, CopiesShareElementsAndClonesDoNot) {
  Array array(Doubles{1, 2, 3, 4}, {2, 2});
  const Array flat = array.reshaped({4});
  const Array clone = array.clone();
  array.mutable_values<double>()[0] = 9;
  EXPECT_EQ(flat.to_doubles(), (Doubles{9, 2, 3, 4}));
  EXPECT_EQ(clone.to_doubles(), (Doubles{1, 2, 3, 4}));
  EXPECT_TRUE(clone.is_sole_owner());
  EXPECT_FALSE(flat.is_sole_owner());
  EXPECT_FALSE(flat == array);
  EXPECT_EQ(std::bit_cast<uintptr_t>(clone.data()) % 64, 0);
}

TEST(Array, RefusesShapesAndTypesThatDoNotFit) {
  EXPECT_THROW(Array(Doubles{1, 2, 3}, {2, 2}), Error);
  EXPECT_THROW(Array::zeros(DType::float32, {-1}), Error);
  EXPECT_THROW(Array::zeros(DType::float32, {int64_t{1} << 40, int64_t{1} << 40}), Error);
  EXPECT_THROW(Array::zeros(DType::string, {1}), Error);
  EXPECT_THROW(Array::scalar(1.0).values<float>(), Error);
  EXPECT_THROW(Array::scalar(1.0).reshaped({2}), Error);
}

TEST(Cast, TruncatesAndSaturatesFloats) {
  const Array values(Doubles{-1.9, 1.9, -1e30, 1e30, NAN});
  using Limits = std::numeric_limits<int64_t>;
  EXPECT_EQ(values.cast(DType::int8).to_integers(), (Integers{-1, 1, -128, 127, 0}));
  EXPECT_EQ(values.cast(DType::uint16).to_integers(), (Integers{0, 1, 0, 65535, 0}));
  EXPECT_EQ(values.to_integers(), (Integers{-1, 1, Limits::min(), Limits::max(), 0}));
}

TEST(Cast, WrapsIntegersAndKeepsAllTheirBits) {
  EXPECT_EQ(Array(Integers{-1, 256, 300}).cast(DType::uint8).to_integers(), (Integers{255, 0, 44}));
  constexpr int64_t kBeyondDouble = (int64_t{1} << 53) + 1;
  EXPECT_EQ(Array::scalar(kBeyondDouble).cast(DType::uint64).to_integers(), Integers{kBeyondDouble});
  EXPECT_EQ(Array::scalar(UINT64_MAX).to_doubles(), Doubles{0x1p64});
}

TEST(Cast, MakesAllButZeroTrue) {
  EXPECT_EQ(Array(Doubles{0, -0.0, 0.25, 256, NAN}).cast(DType::boolean).to_integers(), (Integers{0, 0, 1, 1, 1}));
}

TEST(Cast, ConvertsLongArraysBetweenAnyTwoNumericTypes) {
  Integers values(1000);
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<int64_t>(i % 127);
  for (auto from = static_cast<int>(DType::int8); from <= static_cast<int>(DType::float64); ++from) {
    for (auto to = static_cast<int>(DType::int8); to <= static_cast<int>(DType::float64); ++to) {
      EXPECT_EQ(Array(values).cast(static_cast<DType>(from)).cast(static_cast<DType>(to)).to_integers(), values);
    }
  }
}

TEST(Float16, HasTheValuesOfIeee754) {
  const std::pair<uint16_t, double> known[] = {{0x3c00, 1},        {0xc000, -2},      {0x3555, 0.333251953125},
                                               {0x7bff, 65504},    {0x0400, 0x1p-14}, {0x0001, 0x1p-24},
                                               {0x7c00, INFINITY}, {0x8000, -0.0}};
  for (const auto& [bits, value] : known) {
    EXPECT_EQ(decode(bits, DType::float16), value);
    EXPECT_EQ(encode(value, DType::float16), bits);
  }
  EXPECT_EQ(encode(65519.99, DType::float16), 0x7bff);
  EXPECT_EQ(encode(65520, DType::float16), 0x7c00);
}

TEST(BFloat16, IsTheUpperHalfOfAFloat) {
  for (uint32_t bits = 0; bits <= UINT16_MAX; ++bits) {
    const auto expected = std::bit_cast<float>(bits << 16U);
    const double got = decode(bits, DType::bfloat16);
    ASSERT_TRUE(got == expected || (std::isnan(got) && std::isnan(expected))) << bits;
  }
}

TEST(NarrowFloats, RoundToTheNearestAndTiesToEven) {
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    for (uint16_t below = 0; std::isfinite(decode(below + 1, dtype)); ++below) {
      const double tie = std::midpoint(decode(below, dtype), decode(below + 1, dtype));
      ASSERT_EQ(encode(std::nextafter(tie, 0.0), dtype), below);
      ASSERT_EQ(encode(std::nextafter(tie, INFINITY), dtype), below + 1);
      ASSERT_EQ(encode(-tie, dtype), 0x8000 + below + below % 2);
    }
    EXPECT_TRUE(std::isnan(decode(encode(NAN, dtype), dtype)));
    EXPECT_EQ(decode(encode(-1e300, dtype), dtype), -INFINITY);
    EXPECT_EQ(encode(1e-300, dtype), 0);
  }
}

}  // namespace
}  // namespace regraft
