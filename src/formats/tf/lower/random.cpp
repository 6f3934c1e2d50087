// Random numbers.
#include <array>
#include <cmath>
#include <numbers>

#include "formats/tf/lower/common.h"
#include "nn/special.h"

namespace regraft::tf {
namespace {

using namespace ops;

/// One of `logits`' classes for each of `uniform`'s numbers, in the dtype that the node asks for.
Tensor draw_classes(const TfNode& n, Tensor logits, Tensor uniform) {
  logits = cast(with_rank(logits, 2, "the logits"), DType::float64);
  // A class whose logit is not finite is never drawn.
  const Tensor bounds = cumsum(softmax(where(isfinite(logits), logits, lowest_value(DType::float64))), 1);
  const Tensor points = uniform * slice(bounds, {-1}, {kPastEnd}, {1});
  return as_index_type(n, insertion_points(bounds, points, true), "output_dtype", DType::int64);
}

/// Integers from the node's last input but one up to its last, from uint64 words of random bits.
Tensor integers_in_range(const TfNode& n, Tensor words) {
  const Tensor low = n.input(-2);
  const Tensor high = n.input(-1);
  require(low, low < high, "the range of random integers is empty");
  // Unsigned, so that the width of any range fits.
  const Tensor first = cast(low, DType::uint64);
  return cast(first + fmod(words, cast(high, DType::uint64) - first), low.dtype());
}

// Numbers that differ from run to run. They have TensorFlow's distributions, but are regraft's own.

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

// Numbers that are a function of a seed. These are TensorFlow's own: Philox 4x32-10, drawn as its CPU kernels do.

// A word is 32 bits, kept in a uint64 so that products fit.
constexpr uint64_t kWord = 0xffffffff;

// How TensorFlow numbers its generators.
constexpr int32_t kPhilox = 1;
constexpr int32_t kAutomatic = 3;

Tensor low_word(Tensor x) { return x & kWord; }
Tensor high_word(Tensor x) { return right_shift(x, 32); }
Tensor from_words(Tensor low, Tensor high) { return low | left_shift(high, 32); }

/// All three are uint64 scalars.
struct Generator {
  Tensor key;
  Tensor counter_low;
  Tensor counter_high;

  /// The four words of each of the blocks that lie this far after the counter, along a new last axis.
  Tensor blocks_at(Tensor offsets) const {
    const Tensor low = counter_low + cast(offsets, DType::uint64);
    const Tensor high = counter_high + (low < counter_low);
    std::array<Tensor, 4> x{low_word(low), high_word(low), low_word(high), high_word(high)};
    for (uint64_t round = 0; round < 10; ++round) {
      const Tensor first = x[0] * uint64_t{0xD2511F53};
      const Tensor second = x[2] * uint64_t{0xCD9E8D57};
      x = {high_word(second) ^ x[1] ^ low_word(key + round * 0x9E3779B9), low_word(second),
           high_word(first) ^ x[3] ^ low_word(high_word(key) + round * 0xBB67AE85), low_word(first)};
    }
    return stack({x[0], x[1], x[2], x[3]}, -1);
  }

  /// A vector of at least `count` words.
  Tensor words(Tensor count) const { return flatten(blocks_at(iota(truncate_divide(count + 3, 4)))); }
};

Generator scramble(Tensor seed) {
  const Tensor pair = cast(reshape(seed, {2}), DType::uint64);
  ir::Graph& graph = graph_of(seed);
  const Generator fixed{to_tensor(graph, uint64_t{0x02461e293ec8f720}, DType::uint64), take(pair, 0), take(pair, 1)};
  const Tensor x = fixed.blocks_at(to_indices(graph, 0));
  return {from_words(take(x, 0), take(x, 1)), zeros_like(fixed.key), from_words(take(x, 2), take(x, 3))};
}

// The first versions of the ops are given a seed, and the later ones a key, a counter and an algorithm.

Generator seeded(const TfNode& n) { return scramble(n.input(1)); }

void require_philox(Tensor algorithm) {
  require(algorithm, equal(algorithm, kPhilox) | equal(algorithm, kAutomatic),
          "only the Philox generator is supported");
}

Generator counted(const TfNode& n) {
  require_philox(n.input(3));
  return {take(n.input(1), 0), take(n.input(2), 0), take(n.input(2), 1)};
}

Tensors key_and_counter(const TfNode& n) {
  const Generator generator = scramble(n.input(0));
  return {stack({generator.key}), stack({generator.counter_low, generator.counter_high})};
}

Tensor algorithm(const TfNode& n) { return constant(n.graph(), Array::scalar(kPhilox)); }

Tensors key_counter_and_algorithm(const TfNode& n) {
  Tensors outputs = key_and_counter(n);
  outputs.push_back(algorithm(n));
  return outputs;
}

int64_t words_per_number(DType dtype) { return size_of(dtype) == 8 ? 2 : 1; }

/// The elements at even or at odd places of the last axis.
Tensor alternate(Tensor x, int first) { return slice(x, {first}, {kPastEnd}, {-1}, {2}); }

// Each of these turns the words along the last axis into numbers.

Tensor to_integers(Tensor words, DType dtype) {
  return words_per_number(dtype) == 1 ? words : from_words(alternate(words, 0), alternate(words, 1));
}

/// Takes as many of the low bits as the dtype has after its point.
Tensor to_uniform(Tensor words, DType dtype) {
  int bits = dtype == DType::float64 ? 52 : 23;
  if (size_of(dtype) == 2) bits = dtype == DType::float16 ? 10 : 7;
  if (dtype == DType::float64) words = from_words(alternate(words, 1), alternate(words, 0));
  return cast(words & ((uint64_t{1} << bits) - 1), dtype) * std::ldexp(1.0, -bits);
}

/// The Box-Muller transform.
Tensor to_normal(Tensor words, DType dtype) {
  const Tensor uniform = to_uniform(words, promote(dtype, DType::float32));
  const Tensor radius = sqrt(-2 * log(maximum(alternate(uniform, 0), 1e-7)));
  const Tensor angle = 2 * std::numbers::pi * alternate(uniform, 1);
  return cast(reshape(stack({radius * sin(angle), radius * cos(angle)}, -1), shape_of(uniform)), dtype);
}

Tensor shape_to_draw(const TfNode& n) { return to_vector(n.graph(), n.input(0)); }
Tensor first_of(Tensor numbers, Tensor shape) { return reshape(slice(numbers, {0}, {prod(shape)}, {0}), shape); }

Tensor draw(const Generator& generator, Tensor shape, DType dtype, Tensor (*convert)(Tensor, DType)) {
  return first_of(convert(generator.words(prod(shape) * words_per_number(dtype)), dtype), shape);
}

using Source = Generator (*)(const TfNode&);

template <Source From, Tensor (*Convert)(Tensor, DType)>
Tensor stateless_floats(const TfNode& n) {
  return draw(From(n), shape_to_draw(n), n.dtype("dtype", DType::float32), Convert);
}

template <Source From>
Tensor stateless_integers(const TfNode& n) {
  return integers_in_range(n, draw(From(n), shape_to_draw(n), n.input(-1).dtype(), to_integers));
}

template <Source From>
Tensor any_integers(const TfNode& n) {
  const DType dtype = n.dtype("dtype", DType::uint64);
  return cast(draw(From(n), shape_to_draw(n), dtype, to_integers), dtype);
}

/// Each group of outputs takes the first numbers within two deviations from a stretch of the stream that is its own.
template <Source From>
Tensor truncated_normal(const TfNode& n) {
  const DType dtype = n.dtype("dtype", DType::float32);
  const int64_t group = 4 / words_per_number(dtype);
  // The chance that so many blocks hold too few is below 1e-14.
  const Tensor tried = iota(to_indices(n.graph(), 16 / group));
  const Tensor starts = iota(truncate_divide(prod(shape_to_draw(n)) + (group - 1), group)) * (64 * group);
  const Tensor words = merge_axes(From(n).blocks_at(expand_dims(starts, {1}) + tried), 1, 3);
  const Tensor normal = to_normal(words, promote(dtype, DType::float32));
  const Tensor chosen = arg_top(cast(abs(normal) < 2, DType::int32), group, 1, true);
  return cast(first_of(flatten(gather_elements(normal, chosen, 1)), shape_to_draw(n)), dtype);
}

/// TensorFlow draws other numbers for the later rows if it shares the work among threads.
Tensor stateless_multinomial(const TfNode& n) {
  const Tensor shape = to_vector(n.graph(), {dim_of(n.input(0), 0), scalar_index(n.input(1))});
  return draw_classes(n, n.input(0), draw(scramble(n.input(2)), shape, DType::float64, to_uniform));
}

/// Swaps each row with a random one that does not come before it.
Tensor stateless_shuffle(const TfNode& n) {
  const Tensor x = n.input(0);
  if (x.rank() == 0 || x->type().dim(0) == 0) return identity(x);
  const Tensor count = dim_of(x, 0);
  const Tensor words = cast(counted(n).words(count), DType::int64);
  const Tensors order = repeat(count - 1, {iota(count)}, [&](Tensor row, const Tensors& state) -> Tensors {
    const Tensor pair = stack({row, row + fmod(take(words, row), count - row)});
    return {put(state[0], pair, take(state[0], flip(pair, {0})), 0, Combine::replace)};
  });
  return take(x, order[0]);
}

// The state of a tf.random.Generator is a variable: the two halves of Philox's counter, and then its key.

Generator stored_generator(const TfNode& n) {
  require_philox(n.input(1));
  const Tensor state = cast(with_rank(n.input(0), 1, "the generator's state"), DType::uint64);
  return {take(state, 2), take(state, 0), take(state, 1)};
}

/// Each number has 256 blocks to itself, however few it takes.
Tensor state_after(const TfNode& n, const Generator& generator, Tensor count) {
  const Tensor low = generator.counter_low + cast(to_scalar(count), DType::uint64) * 256;
  const Tensor counter = stack({low, generator.counter_high + (low < generator.counter_low)});
  return concatenate({cast(counter, n.input(0).dtype()), slice(n.input(0), {2}, {kPastEnd}, {0})});
}

Tensors skip_numbers(const TfNode& n) { return {state_after(n, stored_generator(n), n.input(2))}; }
Tensors read_and_skip(const TfNode& n) { return {identity(slice(n.input(0), {0}, {3}, {0})), skip_numbers(n)[0]}; }

/// The old ops that draw from the variable themselves are their stateless siblings, on the state that they skip.
template <Tensor (*Stateless)(const TfNode&)>
Tensors draw_and_skip(const TfNode& n) {
  const Generator generator = stored_generator(n);
  Tensors operands{n.input(2), stack({generator.key}), stack({generator.counter_low, generator.counter_high}),
                   n.input(1)};
  for (const Tensor bound : n.inputs_from(3)) operands.push_back(bound);
  return {Stateless(TfNode(n.source(), operands, n.lowerer())),
          state_after(n, generator, prod(to_vector(n.graph(), n.input(2))))};
}

constexpr Lowering kRandom[] = {
    {"RandomUniform", floats<uniform_from>},
    {"RandomStandardNormal", floats<normal_from>},
    {"TruncatedNormal", floats<truncated_normal_from>},
    {"RandomUniformInt", integers},
    {"RandomShuffle", shuffle},
    {"Multinomial", multinomial},

    {"StatelessRandomUniform", stateless_floats<seeded, to_uniform>},
    {"StatelessRandomNormal", stateless_floats<seeded, to_normal>},
    {"StatelessTruncatedNormal", truncated_normal<seeded>},
    {"StatelessRandomUniformInt", stateless_integers<seeded>},
    {"StatelessRandomUniformFullInt", any_integers<seeded>},
    {"StatelessMultinomial", stateless_multinomial},

    {"StatelessRandomGetAlg", algorithm},
    {"StatelessRandomGetKeyCounter", key_and_counter, kNoInputs, "key counter"},
    {"StatelessRandomGetKeyCounterAlg", key_counter_and_algorithm, kNoInputs, "key counter alg"},
    {"StatelessRandomUniformV2", stateless_floats<counted, to_uniform>},
    {"StatelessRandomNormalV2", stateless_floats<counted, to_normal>},
    {"StatelessTruncatedNormalV2", truncated_normal<counted>},
    {"StatelessRandomUniformIntV2", stateless_integers<counted>},
    {"StatelessRandomUniformFullIntV2", any_integers<counted>},
    {"StatelessShuffle", stateless_shuffle},

    {"RngSkip", skip_numbers, kNoInputs, "", {}, 1},
    {"RngReadAndSkip", read_and_skip, kNoInputs, "value", {}, 1},
    {"StatefulUniform", draw_and_skip<stateless_floats<counted, to_uniform>>, kNoInputs, "output", {}, 1},
    {"StatefulStandardNormalV2", draw_and_skip<stateless_floats<counted, to_normal>>, kNoInputs, "output", {}, 1},
    {"StatefulTruncatedNormal", draw_and_skip<truncated_normal<counted>>, kNoInputs, "output", {}, 1},
    {"StatefulUniformInt", draw_and_skip<stateless_integers<counted>>, kNoInputs, "output", {}, 1},
    {"StatefulUniformFullInt", draw_and_skip<any_integers<counted>>, kNoInputs, "output", {}, 1},
};

}  // namespace

Tensor key_of_run(const TfNode& n) {
  const auto seed = static_cast<uint64_t>(n.attr("seed", 0));
  const auto second = static_cast<uint64_t>(n.attr("seed2", 0));
  // Seeds that are both zero mean none.
  if (seed == 0 && second == 0) return random_key(n.graph(), std::nullopt);
  return random_key(n.graph(), static_cast<int64_t>((seed << 32 | seed >> 32) ^ second));
}

Lowerings random_lowerings() { return kRandom; }

}  // namespace regraft::tf
