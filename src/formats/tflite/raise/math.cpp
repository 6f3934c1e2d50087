// Elementwise ops, reductions and Fourier transforms. TFLite has few elementary functions, so the rest are formulas.
#include <algorithm>
#include <bit>
#include <numbers>

#include "formats/formulas.h"
#include "formats/rankings.h"
#include "formats/tflite/raise/table.h"
#include "ops/fft.h"
#include "passes/patterns.h"

namespace regraft::tflite {
namespace {

using namespace ops;

Tensor raise_arithmetic(const CoreNode& n, const char* op, int64_t version_for_int64) {
  return n.as(op, n.inputs(), {{kVersion, n.dtype() == DType::int64 ? version_for_int64 : 1}});
}

Tensor raise_multiply(const CoreNode& n) {
  return n.input(0) == n.input(1) && is_float(n.dtype()) ? n.as("SQUARE", {n.input(0)}) : raise_arithmetic(n, "MUL", 5);
}

/// Sizes are known to fit in an int32.
bool is_size(Tensor x) {
  if (const std::optional<Shape> numbers = known_integers(x))
    return std::ranges::all_of(*numbers, [](int64_t number) { return number > INT32_MIN && number <= INT32_MAX; });
  return x->facts().elements && std::ranges::none_of(*x->facts().elements, &Dim::is_unknown);
}

/// There is no division of int64. But of an exact multiple, each quotient in float32 gets some 22 more bits right.
Tensor raise_divide(const CoreNode& n) {
  const Tensor a = n.input(0);
  const Tensor b = n.input(1);
  const ir::Node* root = raised_as(b, "SQRT");
  if (root && a.rank() == 0 && number_in(a) == 1) return n.as("RSQRT", root->inputs());
  if (n.dtype() != DType::int64) return raise_arithmetic(n, "DIV", 1);
  if (is_size(a) && is_size(b)) return cast(truncate_divide(narrow(a), narrow(b)), DType::int64);
  const Tensor multiple = a - fmod(a, b);
  const auto estimate = [&](Tensor rest) {
    return cast(round(cast(rest, DType::float32) / cast(b, DType::float32)), DType::int64);
  };
  Tensor quotient = estimate(multiple);
  for (int refinement = 0; refinement < 2; ++refinement) quotient = quotient + estimate(multiple - quotient * b);
  return quotient;
}

/// The built-in remainder has the sign of the divisor.
Tensor raise_fmod(const CoreNode& n) {
  const Tensor b = n.input(1);
  return n.as("FLOOR_MOD", {n.input(0), where((n.input(0) < 0) ^ (b < 0), -b, b)});
}

/// The runtime refuses a negative power of an integer, which is 0 unless that is 1 or -1.
Tensor raise_power(const CoreNode& n) {
  const Tensor base = n.input(0);
  const Tensor exponent = n.input(1);
  if (is_float(n.dtype())) return n.as("POW", n.inputs());
  return where((exponent < 0) & not_equal(abs(base), 1), 0,
               n.as("POW", {base, where(exponent < 0, exponent & 1, exponent)}));
}

Tensor raise_clip(const CoreNode& n) {
  const bool is_relu6 = is_float(n.dtype()) && n.input(0).rank() == n.type().rank() && number_in(n.input(1)) == 0 &&
                        number_in(n.input(2)) == 6;
  return is_relu6 ? n.as("RELU6", {n.input(0)}) : minimum(maximum(n.input(0), n.input(1)), n.input(2));
}

Tensor raise_abs(const CoreNode& n) {
  return is_float(n.dtype()) ? n.as("ABS", n.inputs()) : maximum(n.input(0), -n.input(0));
}
Tensor raise_relu(const CoreNode& n) { return is_float(n.dtype()) ? n.as("RELU", n.inputs()) : maximum(n.input(0), 0); }
Tensor raise_sign(const CoreNode& n) {
  return is_float(n.dtype()) ? n.as("SIGN", n.inputs()) : clip(n.input(0), -1, 1);
}
Tensor raise_rounding(const CoreNode& n, const char* op) {
  return is_float(n.dtype()) ? n.as(op, n.inputs()) : n.input(0);
}

Tensor raise_expm1(Tensor x) {
  const Tensor half = tanh(0.5 * x);
  return where(abs(x) < 1, 2 * half / (1 - half), exp(x) - 1);
}

/// Near zero, twice the series of `arctanh(x / (2 + x))`.
Tensor raise_log1p(Tensor x) {
  const Tensor z = x / (2 + x);
  const Tensor s = square(z);
  return where(abs(x) < 0.25, z * (2 + s * (2.0 / 3 + s * (2.0 / 5 + s * (2.0 / 7)))), log(1 + x));
}

/// For x >= 0, by formula 7.1.26 of Abramowitz and Stegun, whose absolute error is below 1.5e-7.
Tensor normal_tail(Tensor x) {
  const Tensor t = 1 / (1 + 0.3275911 * x);
  return t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)))) *
         exp(-square(x));
}

/// Near zero, the start of its series keeps the relative error small.
Tensor raise_erf(Tensor x) {
  const Tensor series = x * (2 * std::numbers::inv_sqrtpi) * (1 + square(x) * (square(x) * 0.1 - 1.0 / 3));
  return where(abs(x) < 0.1, series, sign(x) * (1 - normal_tail(abs(x))));
}

Tensor raise_erfc(Tensor x) { return where(x < 0, 2 - normal_tail(abs(x)), normal_tail(abs(x))); }
Tensor raise_tan(Tensor x) { return sin(x) / cos(x); }
Tensor raise_arcsin(Tensor x) { return arctan2(x, sqrt((1 - x) * (1 + x))); }
Tensor raise_arccos(Tensor x) { return arctan2(sqrt((1 - x) * (1 + x)), x); }
Tensor raise_arctan(Tensor x) { return arctan2(x, 1); }
Tensor raise_sinh(Tensor x) { return 0.5 * (expm1(x) - expm1(-x)); }
Tensor raise_cosh(Tensor x) { return 0.5 * (exp(x) + exp(-x)); }
Tensor raise_arccosh(Tensor x) { return log(x + sqrt(x - 1) * sqrt(x + 1)); }
Tensor raise_arctanh(Tensor x) { return 0.5 * (log1p(x) - log1p(-x)); }

Tensor raise_arcsinh(Tensor x) {
  const Tensor size = abs(x);
  return sign(x) *
         where(size > 1e4, log(size) + std::numbers::ln2, log1p(size + square(x) / (1 + sqrt(1 + square(x)))));
}

template <Tensor (*Formula)(Tensor)>
Tensor formula(const CoreNode& n) {
  return Formula(n.input(0));
}

Tensor raise_cast(const CoreNode& n) {
  constexpr Dtypes kCastable = kMovable | Dtypes{DType::int8,   DType::uint8,   DType::int16,  DType::uint16,
                                                 DType::uint32, DType::float16, DType::float64};
  const DType to = n.type().dtype;
  if (!kCastable.contains(n.dtype()) || !kCastable.contains(to))
    unsupported("a cast from {} to {} cannot be written for TFLite", n.dtype(), to);
  if (n.dtype() == to) return n.input(0);
  // Sizes go back and forth.
  const ir::Node* inner = raised_as(n.input(0), "CAST");
  if (inner && n.dtype() == DType::int64 && to == DType::int32 && inner->input(0).dtype() == to) return inner->input(0);
  // The attribute only keeps casts to different dtypes from being merged.
  return n.as("CAST", n.inputs(), {{"to", to}});
}

/// There is only the xor of bits, and only up to 32 of them. So the others serve for booleans, and for low bits.
Tensor raise_and(const CoreNode& n) {
  if (n.dtype() == DType::boolean) return n.as("LOGICAL_AND", n.inputs());
  const std::optional<double> mask = number_in(n.input(1));
  if (!mask || *mask < 0 || *mask >= 1 << 30 || !std::has_single_bit(static_cast<uint64_t>(*mask) + 1))
    unsupported("a bitwise and of integers cannot be written for TFLite");
  return n.as("FLOOR_MOD", {n.input(0), n.input(1) + 1});
}

Tensor raise_or(const CoreNode& n) {
  if (n.dtype() != DType::boolean) unsupported("a bitwise or of integers cannot be written for TFLite");
  return n.as("LOGICAL_OR", n.inputs());
}

Tensor raise_xor(const CoreNode& n) {
  return n.as(n.dtype() == DType::boolean ? "NOT_EQUAL" : "BITWISE_XOR", n.inputs());
}
Tensor raise_invert(const CoreNode& n) {
  return n.dtype() == DType::boolean ? n.as("LOGICAL_NOT", n.inputs()) : -1 - n.input(0);
}

/// Products with powers of two wrap around as shifts do. A count that is out of range shifts every bit out.
Tensor raise_left_shift(const CoreNode& n) {
  const auto bits = static_cast<int64_t>(8 * size_of(n.dtype()));
  Shape powers(bits + 1, 0);
  for (int64_t i = 0; i < bits; ++i) powers[i] = static_cast<int64_t>(uint64_t{1} << i);
  const Tensor count = where(n.input(1) < 0, bits, minimum(n.input(1), bits));
  return n.input(0) * take(constant(n.graph(), Array(powers).cast(n.dtype())), count);
}

Tensor raise_right_shift(const CoreNode& n) {
  return n.as("RIGHT_SHIFT", {n.input(0), where(n.input(1) < 0, 31, minimum(n.input(1), 31))});
}

Tensor reduce(const CoreNode& n, const char* op, const char* of_booleans = nullptr) {
  Tensor x = n.input(0);
  const auto& [axes, keep] = n.params<Reduce>();
  if (axes.empty()) return x;
  if (x.rank() > kMostDelegatedAxes) {
    for (const int64_t axis : axes)
      x = along_one_axis(x, axis, [&](Tensor rows) { return emit(*n.node().def, {rows}, Reduce{{1}, true}); });
    return keep ? x : squeeze(x, axes);
  }
  return n.as(n.dtype() == DType::boolean ? of_booleans : op, {x, narrow(x, Array(axes))}, {{"keep_dims", keep}});
}

/// A dynamic size may turn out to be 1. Splitting its axis in two covers both cases.
Tensor raise_sum_to(const CoreNode& n) {
  Tensor x = sum(n.input(0), axis_range(0, n.input(0).rank() - n.type().rank()));
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (n.type().dim(axis) == x->type().dim(axis)) continue;
    const Tensor size = take(n.input(1), axis);
    const Tensor parts = to_vector(n.graph(), {where(equal(size, 1), dim_of(x, axis), 1), size});
    x = n.type().dim(axis) == 1 ? sum(x, {axis}, keep_dims) : sum(reshape(x, shape_with(x, axis, parts)), {axis});
  }
  return x;
}

Tensor raise_arg_extreme(const CoreNode& n) {
  return by_first_extreme(n, [&](Tensor x, int axis, bool largest) {
    // The op does not take int64, and ranking does.
    if (n.dtype() == DType::int64) return squeeze(arg_top(x, 1, axis, largest), {axis});
    return n.as(largest ? "ARG_MAX" : "ARG_MIN", {x, narrow(x, axis)}, {{"output_type", DType::int64}});
  });
}

Tensor raise_arg_top(const CoreNode& n) { return by_top_k(n, "TOPK_V2"); }

Tensor raise_cumsum(const CoreNode& n) {
  const auto [axis, reverse] = n.params<Running>();
  return n.as("CUMSUM", {n.input(0), narrow(n.input(0), axis)}, {{"reverse", reverse}});
}

/// The op takes a real signal whose length is a power of two. Any other is a product with a matrix, in quadratic time.
Tensors raise_fft(const CoreNode& n) {
  const Tensor x = n.input(0);
  const Tensor length = dim_of(x, -1);
  const Tensor bins = n.count() == 1 ? truncate_divide(length, 2) + 1 : length;
  if (const Dim& size = x->type().dim(-1);
      n.count() == 1 && size.is_static() && size.size() > 1 && std::has_single_bit<uint64_t>(size.size())) {
    const Tensor rows = reshape(x, {-1, 1, length});
    const Dims dims{rows->type().dim(0), 1, n.type().dim(-1)};
    const Tensor spectrum =
        builtin("RFFT2D", {rows, narrow(x, Array(Shape{1, size.size()}))}, {DType::complex64, dims});
    const auto part = [&](const char* op) {
      return reshape(builtin(op, {spectrum}, {x.dtype(), dims}), shape_with(x, x.rank() - 1, bins));
    };
    return {part("REAL"), part("IMAG")};
  }
  const Tensor steps = cast(fmod(expand_dims(iota(length), {1}) * iota(bins), length), x.dtype());
  const Tensor phase = steps * (-2 * std::numbers::pi) / length;
  if (n.count() == 1) return {matmul(x, cos(phase)), matmul(x, sin(phase))};
  return {matmul(x, cos(phase)) - matmul(n.input(1), sin(phase)),
          matmul(x, sin(phase)) + matmul(n.input(1), cos(phase))};
}

constexpr Dtypes kBits{DType::boolean, DType::int32, DType::int64};

constexpr Raising kMathRaisings[] = {
    {&add_op, [](const CoreNode& n) { return raise_arithmetic(n, "ADD", 4); }},
    {&subtract_op, [](const CoreNode& n) { return raise_arithmetic(n, "SUB", 4); }},
    {&multiply_op, raise_multiply},
    {&divide_op, raise_divide},
    {&fmod_op, raise_fmod},
    {&power_op, raise_power, kWords},
    {&maximum_op, "MAXIMUM"},
    {&minimum_op, "MINIMUM"},
    {&clip_op, raise_clip},
    {&negative_op, "NEG"},
    {&abs_op, raise_abs},
    {&sign_op, raise_sign},
    {&floor_op, [](const CoreNode& n) { return raise_rounding(n, "FLOOR"); }},
    {&ceil_op, [](const CoreNode& n) { return raise_rounding(n, "CEIL"); }},
    {&round_op, [](const CoreNode& n) { return raise_rounding(n, "ROUND"); }},
    {&relu_op, raise_relu},

    {&sqrt_op, "SQRT"},
    {&exp_op, "EXP"},
    {&log_op, "LOG"},
    {&sigmoid_op, "LOGISTIC"},
    {&tanh_op, "TANH"},
    {&sin_op, "SIN"},
    {&cos_op, "COS"},
    {&arctan2_op, "ATAN2"},
    {&gelu_op,
     [](const CoreNode& n) {
       return n.as("GELU", n.inputs(), {{"approximate", n.params<Gelu>().approximate}});
     }},
    {&expm1_op, formula<raise_expm1>},
    {&log1p_op, formula<raise_log1p>},
    {&erf_op, formula<raise_erf>},
    {&erfc_op, formula<raise_erfc>},
    {&tan_op, formula<raise_tan>},
    {&arcsin_op, formula<raise_arcsin>},
    {&arccos_op, formula<raise_arccos>},
    {&arctan_op, formula<raise_arctan>},
    {&sinh_op, formula<raise_sinh>},
    {&cosh_op, formula<raise_cosh>},
    {&arcsinh_op, formula<raise_arcsinh>},
    {&arccosh_op, formula<raise_arccosh>},
    {&arctanh_op, formula<raise_arctanh>},

    {&equal_op, "EQUAL", kMovable},
    {&less_op, "LESS"},
    {&less_equal_op, "LESS_EQUAL"},
    {&where_op, "SELECT_V2", kMovable},
    {&cast_op, raise_cast, Dtypes::all()},
    {&and_op, raise_and, kBits},
    {&or_op, raise_or, kBits},
    {&xor_op, raise_xor, Dtypes{DType::boolean, DType::int32, DType::uint32}},
    {&invert_op, raise_invert, kBits},
    {&left_shift_op, raise_left_shift},
    {&right_shift_op, raise_right_shift, Dtypes{DType::int32}},

    {&sum_op, [](const CoreNode& n) { return reduce(n, "SUM"); }},
    {&prod_op, [](const CoreNode& n) { return reduce(n, "REDUCE_PROD"); }},
    {&mean_op, [](const CoreNode& n) { return reduce(n, "MEAN"); }},
    {&max_op, [](const CoreNode& n) { return reduce(n, "REDUCE_MAX", "REDUCE_ANY"); }, kMovable},
    {&min_op, [](const CoreNode& n) { return reduce(n, "REDUCE_MIN", "REDUCE_ALL"); }, kMovable},
    {&sum_to_op, raise_sum_to},
    {&arg_extreme_op, raise_arg_extreme},
    {&arg_top_op, raise_arg_top},
    {&cumsum_op, raise_cumsum},
    {&recurrence_op, raise_recurrence},
    {&fft_op, raise_fft, kFloat},
};

}  // namespace

Tensor broadcasting(std::string_view op, Tensors inputs, const Type& output, Attributes options) {
  // Most kernels end the process if they have to broadcast over more axes than this.
  const int most_axes = op == "ATAN2" ? 0 : op == "ADD" || op == "SUB" || op == "MUL" ? 5 : 4;
  if (output.rank() <= most_axes || inputs.size() == 1) return builtin(op, inputs, output, std::move(options));
  ir::Graph& graph = graph_of(inputs[0]);
  Tensor shape = to_vector(graph, Shape(output.rank(), 1));
  for (const Tensor input : inputs) {
    const Tensor sizes = to_vector(graph, {Array(Shape(output.rank() - input.rank(), 1)), shape_of(input)});
    shape = input->type().dims() == output.dims() ? sizes : where(equal(sizes, 1), shape, sizes);
  }
  for (Tensor& input : inputs) {
    if (input.rank() > 0 || most_axes == 0) input = flatten(broadcast_to(input, shape));
  }
  return reshape(builtin(op, inputs, {output.dtype, Dims{output.element_count()}}, std::move(options)), shape);
}

Raisings math_raisings() { return kMathRaisings; }

}  // namespace regraft::tflite
