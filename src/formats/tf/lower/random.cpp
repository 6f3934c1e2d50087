// Random numbers that differ from run to run. They have TensorFlow's distributions, but are regraft's own.
#include "formats/tf/lower/random.h"

#include <cmath>
#include <numbers>

#include "formats/tf/lower/common.h"
#include "formats/tf/lower/special.h"

namespace regraft::tf {

using namespace ops;

namespace {

/// A normal distribution without what lies beyond two deviations.
Tensor truncated_normal_from(Tensor key, Tensor shape, DType dtype) {
  const double tail = 0.5 * std::erfc(std::numbers::sqrt2);
  const Tensor uniform = uniform_from(key, shape, promote(dtype, DType::float32));
  return cast(clip(normal_quantile(tail + (1 - 2 * tail) * uniform), -2, 2), dtype);
}

template <Tensor (*Draw)(Tensor, Tensor, DType)>
Tensor floats(const TfNode& n) {
  return Draw(key_of_run(n), to_vector(n.graph(), n.input(0)), n.dtype("dtype"));
}

Tensor integers(const TfNode& n) {
  return integers_in_range(n, cast(bits_from(key_of_run(n), to_vector(n.graph(), n.input(0))), DType::uint64));
}

Tensor shuffle(const TfNode& n) {
  const Tensor x = n.input(0);
  return x.rank() == 0 ? identity(x) : take(x, argsort(bits_from(key_of_run(n), dims_of(x, {0}))));
}

Tensor multinomial(const TfNode& n) {
  const Tensor shape = to_vector(n.graph(), {dim_of(n.input(0), 0), scalar_index(n.input(1))});
  return draw_classes(n, n.input(0), uniform_from(key_of_run(n), shape, DType::float64));
}

constexpr Lowering kRandom[] = {
    {"RandomUniform", floats<uniform_from>},
    {"RandomStandardNormal", floats<normal_from>},
    {"TruncatedNormal", floats<truncated_normal_from>},
    {"RandomUniformInt", integers},
    {"RandomShuffle", shuffle},
    {"Multinomial", multinomial},
};

}  // namespace

Tensor key_of_run(const TfNode& n) {
  const auto seed = static_cast<uint64_t>(n.attr("seed", 0));
  const auto second = static_cast<uint64_t>(n.attr("seed2", 0));
  // Seeds that are both zero mean none.
  if (seed == 0 && second == 0) return random_key(n.graph(), std::nullopt);
  return random_key(n.graph(), static_cast<int64_t>((seed << 32 | seed >> 32) ^ second));
}

Tensor draw_classes(const TfNode& n, Tensor logits, Tensor uniform) {
  logits = cast(with_rank(logits, 2, "the logits"), DType::float64);
  // A class whose logit is not finite is never drawn.
  const Tensor bounds = cumsum(softmax(where(isfinite(logits), logits, lowest_value(DType::float64))), 1);
  const Tensor points = uniform * slice(bounds, {-1}, {kPastEnd}, {1});
  return as_index_type(n, insertion_points(bounds, points, true), "output_dtype", DType::int64);
}

Tensor integers_in_range(const TfNode& n, Tensor words) {
  const Tensor low = n.input(-2);
  const Tensor high = n.input(-1);
  require(low, low < high, "the range of random integers is empty");
  // Unsigned, so that the width of any range fits.
  const Tensor first = cast(low, DType::uint64);
  return cast(first + fmod(words, cast(high, DType::uint64) - first), low.dtype());
}

Lowerings random_lowerings() { return kRandom; }

}  // namespace regraft::tf
