// Elementwise ops, quantisation, reductions and random numbers.
#include <set>

#include "formats/tflite/lower/table.h"
#include "nn/all.h"
#include "nn/bitcast.h"
#include "nn/indexing.h"
#include "nn/quantization.h"

namespace regraft::tflite {
namespace {

using namespace ops;

Tensor add_all(const TfliteNode& n) {
  Tensor total;
  for (const Tensor x : n.inputs()) total = total ? total + x : x;
  return total;
}

Tensor hard_swish(Tensor x) { return x * relu6(x + 3) * (1.0 / 6); }
Tensor prelu(Tensor x, Tensor slope) { return leaky_relu(x, slope); }
Tensor select(const TfliteNode& n) { return select_rows(n.input(0), n.input(1), n.input(2)); }

/// The runtime clamps the count, where the core op would shift every bit out.
Tensor shift_right(Tensor x, Tensor count) { return right_shift(x, clip(count, 0, 8 * size_of(x.dtype()) - 1)); }

/// The dialect does the rest.
Tensor cast_to(const TfliteNode& n) {
  return identity(is_complex(n.input(0).dtype()) && !is_complex(n.dtype()) ? real(n.input(0)) : n.input(0));
}

Tensor bucketize(const TfliteNode& n) {
  const Tensor bounds = constant(n.graph(), Array(n.attr<std::vector<double>>("boundaries")));
  return sum(expand_dims(n.input(0), {-1}) >= bounds, {-1});
}

/// The scale and the zero point, shaped to broadcast against `x`.
Quantized levels_like(const TfliteNode& n, Tensor x) {
  const Granularity each{n.integer("quantized_dimension")};
  const auto spread = [&](const Array& values) {
    return each.spread(constant(n.graph(), values.cast(DType::float32)), x);
  };
  return {x, spread(Array(n.attr<std::vector<double>>("scale"))), spread(Array(n.attr<Shape>("zero_point")))};
}

Tensor quantize_linear(const TfliteNode& n) {
  if (!n.has("scale")) return identity(n.input(0));
  const auto [x, scale, zero_point] = levels_like(n, n.input(0));
  return quantize(x / scale, zero_point, n.dtype());
}

/// A stored tensor is floats already.
Tensor dequantize_linear(const TfliteNode& n) {
  if (!n.has("scale")) return identity(n.input(0));
  const auto [levels, scale, zero_point] = levels_like(n, n.input(0));
  return (cast_with_surrogate(levels, DType::float32) - zero_point) * scale;
}

/// What was pruned stays so in training, as the file has no room for it.
Tensor densify(const TfliteNode& n) {
  return n.has("mask") ? where(n.attr<Array>("mask"), n.input(0), 0) : identity(n.input(0));
}

Tensor fake_quant(const TfliteNode& n) {
  const int64_t bits = n.integer("num_bits");
  if (bits < 2 || bits > 16) fail("expected from 2 to 16 bits, got {}", bits);
  const auto bound = [&](const char* name) { return to_tensor(n.graph(), n.number(name), DType::float32); };
  return fake_quantize(n.input(0), bound("min"), bound("max"), n.flag("narrow_range") ? 1 : 0, (1 << bits) - 1);
}

/// An axis may be listed twice.
template <Tensor (*Reduce)(Tensor, const Over&, bool)>
Tensor reduction(const TfliteNode& n) {
  const Tensor x = n.input(0);
  std::set<int64_t> axes;
  for (const int64_t axis : constant_integers(n.input(1), "the axes")) axes.insert(wrap_axis(axis, x.rank()));
  return Reduce(x, Axes(axes.begin(), axes.end()), n.flag("keep_dims"));
}

template <Tensor (*Search)(Tensor, int64_t, bool)>
Tensor arg_reduction(const TfliteNode& n) {
  return Search(n.input(0), constant_integer(n.input(1), "the axis"), false);
}

Tensor running_total(const TfliteNode& n) {
  return running_sum(n.input(0), constant_integer(n.input(1), "the axis"), n.flag("exclusive"), n.flag("reverse"));
}

Tensors largest(const TfliteNode& n) {
  const auto [values, indices] = top_k(n.input(0), to_scalar(n.input(1)));
  return {values, indices};
}

Tensor rfft_2d(const TfliteNode& n) {
  const Tensor lengths = reshape(n.input(1), {2});
  return fft(rfft(n.input(0), take(lengths, 1)), take(lengths, 0), -2);
}

Tensor uniform(const TfliteNode& n) { return random_uniform(n.graph(), n.input(0), n.dtype()); }
Tensor normal(const TfliteNode& n) { return random_normal(n.graph(), n.input(0), n.dtype()); }

/// The largest logit after Gumbel noise.
Tensor multinomial(const TfliteNode& n) {
  const Tensor logits = with_rank(n.input(0), 2, "the logits");
  const Sizes shape{dim_of(logits, 0), to_scalar(n.input(1)), dim_of(logits, 1)};
  return argmax(expand_dims(logits, {1}) - log(-log(random_uniform(n.graph(), shape, DType::float32))), 2);
}

constexpr Lowering kMath[] = {
    {"ADD", binary<add>},
    {"SUB", binary<subtract>},
    {"MUL", binary<multiply>},
    {"DIV", binary<truncate_divide>},
    {"FLOOR_DIV", binary<floor_divide>},
    {"FLOOR_MOD", binary<mod>},
    {"POW", binary<safe_power>},
    {"MAXIMUM", binary<first_maximum>},
    {"MINIMUM", binary<first_minimum>},
    {"ATAN2", binary<arctan2>},
    {"SQUARED_DIFFERENCE", [](const TfliteNode& n) { return square(n.input(0) - n.input(1)); }},
    {"ADD_N", add_all},
    {"NEG", unary<negative>},
    {"ABS COMPLEX_ABS", unary<abs>},
    {"SIGN", unary<sign>},
    {"FLOOR", unary<floor>},
    {"CEIL", unary<ceil>},
    {"ROUND", unary<round>},
    {"SQUARE", unary<square>},
    {"SQRT", unary<sqrt>},
    {"RSQRT", [](const TfliteNode& n) { return 1 / sqrt(n.input(0)); }},
    {"EXP", unary<exp>},
    {"LOG", unary<log>},
    {"SIN", unary<sin>},
    {"COS", unary<cos>},
    {"REAL", unary<real>},
    {"IMAG", unary<imag>},

    {"LOGISTIC", unary<sigmoid>},
    {"TANH", unary<tanh>},
    {"RELU", unary<relu>},
    {"RELU6", unary<relu6>},
    {"RELU_N1_TO_1", [](const TfliteNode& n) { return clip(n.input(0), -1, 1); }},
    {"RELU_0_TO_1", [](const TfliteNode& n) { return clip(n.input(0), 0, 1); }},
    {"LEAKY_RELU", [](const TfliteNode& n) { return leaky_relu(n.input(0), n.number("alpha")); }},
    {"PRELU", binary<prelu>, kAllInputs, {1}},
    {"ELU", [](const TfliteNode& n) { return elu(n.input(0), 1, true); }},
    {"GELU", [](const TfliteNode& n) { return gelu(n.input(0), n.flag("approximate")); }},
    {"HARD_SWISH", unary<hard_swish>},
    {"SOFTMAX",
     [](const TfliteNode& n) { return softmax(n.number("beta") == 1 ? n.input(0) : n.input(0) * n.number("beta")); }},
    {"LOG_SOFTMAX", [](const TfliteNode& n) { return log_softmax(n.input(0)); }},

    {"EQUAL", binary<equal>, kNoInputs},
    {"NOT_EQUAL", binary<not_equal>, kNoInputs},
    {"LESS", binary<less>, kNoInputs},
    {"LESS_EQUAL", binary<less_equal>, kNoInputs},
    {"GREATER", binary<greater>, kNoInputs},
    {"GREATER_EQUAL", binary<greater_equal>, kNoInputs},
    {"LOGICAL_AND", binary<bitwise_and>, kNoInputs},
    {"LOGICAL_OR", binary<bitwise_or>, kNoInputs},
    {"LOGICAL_NOT", unary<invert>, kNoInputs},
    {"BITWISE_XOR", binary<bitwise_xor>, kNoInputs},
    {"RIGHT_SHIFT", binary<shift_right>, kNoInputs},
    {"SELECT", select, {1, 2}},
    {"SELECT_V2", [](const TfliteNode& n) { return where(n.input(0), n.input(1), n.input(2)); }, {1, 2}},
    {"BUCKETIZE", bucketize, kNoInputs},

    {"CAST", cast_to},
    {"BITCAST", [](const TfliteNode& n) { return bitcast(n.input(0), n.dtype()); }, kNoInputs},
    {"QUANTIZE", quantize_linear},
    {"DEQUANTIZE", dequantize_linear},
    {"DENSIFY", densify},
    {"FAKE_QUANT", fake_quant},

    {"SUM", reduction<sum>},
    {"MEAN", reduction<truncated_mean>},
    {"REDUCE_PROD", reduction<prod>},
    {"REDUCE_MAX", reduction<max>},
    {"REDUCE_MIN", reduction<min>},
    {"REDUCE_ALL", reduction<all>, kNoInputs},
    {"REDUCE_ANY", reduction<any>, kNoInputs},
    {"ARG_MAX", arg_reduction<argmax>, kNoInputs},
    {"ARG_MIN", arg_reduction<argmin>, kNoInputs},
    {"CUMSUM", running_total},
    {"TOPK_V2", largest},
    {"RFFT2D", rfft_2d},

    {"RANDOM_UNIFORM", uniform, kNoInputs},
    {"RANDOM_STANDARD_NORMAL", normal, kNoInputs},
    {"MULTINOMIAL", multinomial, kNoInputs},
};

}  // namespace

Lowerings math_lowerings() { return kMath; }

}  // namespace regraft::tflite
