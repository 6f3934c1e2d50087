#include "nn/hashing.h"

#include "ops/all.h"

namespace regraft::ops {
namespace {

/// That of the lowest int64.
constexpr int64_t kLongestSpelling = 20;

Tensor fold_high_bits(Tensor x) { return x ^ right_shift(x, 47); }
Tensor rotate_right(Tensor x, int bits) { return right_shift(x, bits) | left_shift(x, 64 - bits); }

/// The characters of integers along a new last axis. They are aligned to its end.
class Spelling {
 public:
  explicit Spelling(Tensor x) {
    Shape powers{1};
    while (std::ssize(powers) < kLongestSpelling - 1) powers.insert(powers.begin(), powers[0] * 10);
    const Tensor column = expand_dims(x, {-1});
    const Tensor heads = truncate_divide(column, Array(powers));
    const Tensor digits = maximum(sum(cast(not_equal(heads, 0), DType::int64), {-1}, keep_dims), 1);
    const Tensor figures = concatenate({zeros_like(column), abs(fmod(heads, 10))}, -1) + int{'0'};
    const Tensor places = iota(to_indices(graph_of(x), kLongestSpelling));
    characters_ = where(places < kLongestSpelling - digits, int{'-'}, figures);
    length_ = squeeze(digits, {-1}) + cast(x < 0, DType::int64);
  }

  Tensor length() const { return length_; }

  Tensor word(int64_t first, int64_t count) const { return word(to_indices(graph_of(length_), first), count); }

  /// So many characters as a little-endian number. Past either end it is of no meaning.
  Tensor word(Tensor first, int64_t count) const {
    // By halves: onnxruntime sums int64 as doubles.
    if (count > 4) return word(first, 4) + left_shift(word(first + 4, count - 4), 32);
    const Tensor steps = iota(to_indices(graph_of(length_), count));
    const Tensor places = expand_dims(kLongestSpelling - length_ + first, {-1}) + steps;
    const Tensor bytes = take_along_axis(characters_, clip(places, 0, kLongestSpelling - 1), -1);
    Shape weights{1};
    while (std::ssize(weights) < count) weights.push_back(weights.back() * 256);
    return cast(sum(bytes * Array(weights), {-1}), DType::uint64);
  }

 private:
  Tensor characters_;
  Tensor length_;
};

}  // namespace

Tensor fingerprint_decimal(Tensor x) {
  constexpr uint64_t kPrimes[] = {0xc3a5c85c97cb3127, 0xb492b66fbe98f273, 0x9ae16a3b2f90404f};
  const Spelling text(cast(x, DType::int64));
  const Tensor length = text.length();
  const Tensor size = cast(length, DType::uint64);
  const Tensor factor = size + size + kPrimes[2];
  const auto combine = [&](Tensor u, Tensor v) {
    return fold_high_bits((v ^ fold_high_bits((u ^ v) * factor)) * factor) * factor;
  };
  const Tensor head = text.word(0, 8);
  const Tensor tail = text.word(length - 8, 8);

  const Tensor front = text.word(0, 1) + left_shift(text.word(truncate_divide(length, 2), 1), 8);
  const Tensor back = size + left_shift(text.word(length - 1, 1), 2);
  const Tensor up_to_3 = fold_high_bits((front * kPrimes[2]) ^ (back * kPrimes[0])) * kPrimes[2];
  const Tensor up_to_7 = combine(size + left_shift(text.word(0, 4), 3), text.word(length - 4, 4));
  const Tensor shifted = head + kPrimes[2];
  const Tensor up_to_16 =
      combine(rotate_right(tail, 37) * factor + shifted, (rotate_right(shifted, 25) + tail) * factor);
  const Tensor first = head * kPrimes[1];
  const Tensor second = text.word(8, 8);
  const Tensor last = tail * factor;
  const Tensor longer =
      combine(rotate_right(first + second, 43) + rotate_right(last, 30) + text.word(length - 16, 8) * kPrimes[2],
              first + rotate_right(second + kPrimes[2], 18) + last);
  return where(length <= 3, up_to_3, where(length <= 7, up_to_7, where(length <= 16, up_to_16, longer)));
}

Tensor fingerprint_cross(const Tensors& features) {
  constexpr uint64_t kFactor = 0xc6a4a7935bd1e995;
  Tensor hash = to_tensor(graph_of(features[0]), kCrossKey, DType::uint64);
  for (const Tensor feature : features) {
    const Tensor mixed = fold_high_bits(cast(cast(feature, DType::int64), DType::uint64) * kFactor) * kFactor;
    hash = fold_high_bits(fold_high_bits((hash ^ kFactor ^ mixed) * kFactor) * kFactor);
  }
  return hash;
}

Tensor bin_of(Tensor hash, int64_t bins) {
  // By halves: some runtimes have no uint64 to divide.
  return mod(mod(cast(right_shift(hash, 1), DType::int64), bins) * 2 + cast(hash & 1, DType::int64), bins);
}

}  // namespace regraft::ops
