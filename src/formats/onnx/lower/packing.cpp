// Pack and Unpack. Both regroup digits, least significant first: codes into groups, groups into bits, bits into words.
#include <bit>
#include <cstdint>

#include "formats/onnx/lower/table.h"
#include "nn/all.h"

namespace regraft::onnx {
namespace {

using namespace ops;

struct Packing {
  int64_t radix;
  int64_t group_size;
  /// The bits that one group takes.
  int64_t width;
};

Packing packing_of(const OnnxNode& n) {
  if (n.has("bits")) {
    const auto bits = n.attr<int64_t>("bits");
    if (bits < 1 || bits > 8) fail("the attribute 'bits' must be from 1 to 8, but is {}", bits);
    return {int64_t{1} << bits, 1, bits};
  }
  const auto radix = n.attr<int64_t>("radix");
  const auto group_size = n.attr<int64_t>("group_size");
  if (radix < 2 || radix > 256 || group_size < 1) fail("cannot pack groups of {} in the radix {}", group_size, radix);
  int64_t groups = 1;
  for (int64_t i = 0; i < group_size; ++i) {
    if (groups > INT64_MAX / radix) fail("groups of {} in the radix {} do not fit an int64", group_size, radix);
    groups *= radix;
  }
  return {radix, group_size, static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(groups - 1)))};
}

int64_t bits_of_word(DType dtype) {
  if (dtype != DType::uint8 && dtype != DType::uint32) fail("packed words must be uint8 or uint32, not {}", dtype);
  return dtype == DType::uint8 ? 8 : 32;
}

Array place_values(int64_t radix, int64_t count) {
  Shape values{1};
  while (std::ssize(values) < count) values.push_back(values.back() * radix);
  return Array(values);
}

Tensor runs_in(Tensor length, int64_t run) { return floor_divide(length + (run - 1), run); }

/// Makes a number of every `count` digits along the last axis, with zeros after the last digit.
Tensor join_digits(Tensor digits, int64_t radix, int64_t count) {
  const int last = digits.rank() - 1;
  const Tensor numbers = runs_in(dim_of(digits, last), count);
  const Tensor whole = pad(digits, Shape(last + 1), {Array(Shape(last)), numbers * count - dim_of(digits, last)});
  return sum(reshape(whole, {dims_between(digits, 0, last), numbers, count}) * place_values(radix, count), {-1});
}

/// The first `length` digits of the numbers along the last axis, which have `count` each.
Tensor split_digits(Tensor numbers, int64_t radix, int64_t count, Tensor length) {
  const Tensor digits = fmod(truncate_divide(expand_dims(numbers, {-1}), place_values(radix, count)), radix);
  return index(merge_axes(digits, digits.rank() - 2, digits.rank()), {Ellipsis{}, Slice{.stop = length}});
}

Tensor pack(const OnnxNode& n) {
  const auto [radix, group_size, width] = packing_of(n);
  const int64_t axis = n.attr("axis", -1);
  const DType word = n.dtype("output_type", DType::uint8);
  const Tensor groups = join_digits(moveaxis(as(n.input(0), DType::int64), axis, -1), radix, group_size);
  const Tensor bits = split_digits(groups, 2, width, dim_of(groups, -1) * width);
  return moveaxis(cast(join_digits(bits, 2, bits_of_word(word)), word), -1, axis);
}

Tensor unpack(const OnnxNode& n) {
  const auto [radix, group_size, width] = packing_of(n);
  const int64_t axis = n.attr("axis", -1);
  const int64_t word_bits = bits_of_word(n.input(0).dtype());
  const Tensor count = to_scalar(n.input(1));
  const Tensor used = runs_in(count, group_size) * width;
  Tensor words = moveaxis(as(n.input(0), DType::int64), axis, -1);
  words = require(words, (count >= 0) & equal(runs_in(used, word_bits), dim_of(words, -1)),
                  "the number of words does not fit the count of codes");
  const Tensor groups = join_digits(split_digits(words, 2, word_bits, used), 2, width);
  return moveaxis(cast(split_digits(groups, radix, group_size, count), DType::uint8), -1, axis);
}

constexpr Lowering kPackings[] = {
    {"Pack", 29, pack, kNoInputs},
    {"Unpack", 29, unpack, kNoInputs},
};

}  // namespace

Lowerings packing_lowerings() { return kPackings; }

}  // namespace regraft::onnx
