// The arithmetic of keras.ops, and of TensorFlow's functions as Keras 2 records them.
#include <cmath>
#include <numbers>

#include "formats/keras/lower/common.h"

namespace regraft::keras {
namespace {

using namespace ops;

template <Tensor (*Function)(const Operand&, const Operand&)>
Tensor binary(const Call& n) {
  return Function(n.operand("x"), n.operand("y"));
}

template <Tensor (*Function)(Tensor, Tensor)>
Tensor of_one_dtype(const Call& n) {
  const Tensors pair = unify(n.graph(), {n.operand("x"), n.operand("y")});
  return Function(pair[0], pair[1]);
}

template <Tensor (*Function)(const Operand&, const Operand&)>
Tensor logical(const Call& n) {
  return Function(to_tensor(n.graph(), n.x(), DType::boolean), to_tensor(n.graph(), n.operand("y"), DType::boolean));
}

/// TensorFlow divides wide integers as float64.
Tensor quotient(const Call& n) {
  const Tensors pair = unify(n.graph(), {n.operand("x"), n.operand("y")});
  const bool widens = n.is_keras2() && is_integer(pair[0].dtype()) && size_of(pair[0].dtype()) > 2;
  return (widens ? cast(pair[0], DType::float64) : pair[0]) / pair[1];
}

Tensor clip_between(const Call& n) {
  return clip(n.x(), n.operand(n.is_keras2() ? "clip_value_min" : "x_min"),
              n.operand(n.is_keras2() ? "clip_value_max" : "x_max"));
}

Tensor round_to(const Call& n) {
  const double scale = std::pow(10.0, n.number("decimals", 0));
  return scale == 1 ? round(n.x()) : round(n.x() * scale) / scale;
}

/// TensorFlow's second parameter is called x, as the first of every function is here.
Tensor choose(const Call& n) {
  const Tensors xs = n.tensors("x");
  if (xs.empty()) unsupported("its condition must be a symbolic tensor");
  const Operand if_true = !n.is_keras2() ? n.operand("x1") : xs.size() > 1 ? Operand(xs[1]) : n.array("x");
  const Tensor condition = to_tensor(n.graph(), xs[0], DType::boolean);
  const Tensors sides = unify(n.graph(), {if_true, n.operand(n.is_keras2() ? "y" : "x2")});
  if (n.word("function", "") != "compat.v1.where") return where(condition, sides[0], sides[1]);
  check_shapes("*,*", sides);
  return select_rows(condition, sides[0], sides[1]);
}

Tensor convert(const Call& n) {
  return identity(n.has("dtype") ? to_tensor(n.graph(), n.x(), parse_dtype(n.word("dtype"))) : n.x());
}

MaskFlow keeps_mask_unless_converted(const Config& config, Masks masks) {
  if (!masks.any || (config.has("dtype") && parse_dtype(config.word("dtype")) != masks.dtype)) return {};
  return returns_input(config, masks);
}

Tensor add_n(const Call& n) {
  const Tensors xs = n.xs();
  return to_tensor(n.graph(), sum(stack({xs.begin(), xs.end()}), {0}), xs[0].dtype());
}

Axes reduced_axes(const Call& n) { return n.integers("axis", axis_range(0, n.x().rank())); }

template <Tensor (*Reduce)(Tensor, const Over&, bool)>
Tensor reduce(const Call& n) {
  const Tensor y = Reduce(convert(n), reduced_axes(n), n.flag("keepdims"));
  // Keras counts in 32 bits, and TensorFlow's mean of integers is one.
  const DType dtype = n.x().dtype();
  if (n.is_keras2() && dtype != DType::boolean) return to_tensor(n.graph(), y, dtype);
  return y.dtype() == DType::int64 && size_of(dtype) < 4 ? cast(y, is_unsigned(dtype) ? DType::uint32 : DType::int32)
                                                         : y;
}

Tensor deviation(Tensor x, const Over& over, bool keep) { return sqrt(var(x, over, keep)); }

/// Without an axis, keras.ops flattens, and TensorFlow takes the first.
Tensor flat_unless_along_axis(const Call& n) { return n.has("axis") || n.is_keras2() ? n.x() : reshape(n.x(), {-1}); }

template <Tensor (*Search)(Tensor, int64_t, bool)>
Tensor search(const Call& n) {
  Tensor y = Search(flat_unless_along_axis(n), n.integer("axis", 0), n.flag("keepdims"));
  if (n.flag("keepdims") && !n.has("axis")) y = reshape(y, Shape(n.x().rank(), 1));
  return cast(y, parse_dtype(n.word("output_type", n.is_keras2() ? "int64" : "int32")));
}

template <Tensor (*Run)(Tensor, int64_t, bool, bool)>
Tensor running(const Call& n) {
  const Tensor x = convert(n);
  const Tensor numbers = x.dtype() == DType::boolean ? cast(x, DType::int32) : x;
  return Run(flat_unless_along_axis(n.on(numbers)), n.integer("axis", 0), n.flag("exclusive"), n.flag("reverse"));
}

Tensor multiply_matrices(const Call& n) {
  const Tensors pair = unify(n.graph(), {n.operand("x"), n.operand("b")});
  return matmul(n.flag("transpose_a") ? swapaxes(pair[0], -1, -2) : pair[0],
                n.flag("transpose_b") ? swapaxes(pair[1], -1, -2) : pair[1]);
}

Tensor contract(const Call& n) {
  const Tensors xs = n.xs();
  return einsum(n.word("subscripts"), {xs.begin(), xs.end()});
}

/// By a count of axes, or by a list of them for each operand.
Tensor tensor_product(const Call& n) {
  const Tensors pair = unify(n.graph(), {n.operand("x"), n.operand("b")});
  const Shape given = n.integers("axes", Shape{2});
  const bool is_count = !n.has("axes") || n.array("axes").rank() == 0;
  if (is_count ? given[0] < 0 || given[0] > pair[0].rank() : given.size() % 2 != 0)
    fail("the axes {} do not fit", given);
  Axes summed[2] = {{given.begin(), given.begin() + std::ssize(given) / 2},
                    {given.begin() + std::ssize(given) / 2, given.end()}};
  if (is_count)
    std::tie(summed[0], summed[1]) =
        std::pair(axis_range(pair[0].rank() - given[0], pair[0].rank()), axis_range(0, given[0]));
  Tensor matrices[2];
  Tensor kept_sizes[2];
  for (int side = 0; side < 2; ++side) {
    const Tensor x = pair[side];
    Axes order = all_but(normalize_axes(summed[side], x.rank()), x.rank());
    kept_sizes[side] = dims_of(x, order);
    const auto kept = std::ssize(order);
    for (const int64_t axis : summed[side]) order.push_back(wrap_axis(axis, x.rank()));
    matrices[side] = flatten_2d(transpose(x, order), kept);
  }
  return reshape(matmul(matrices[0], swapaxes(matrices[1], 0, 1)), {kept_sizes[0], kept_sizes[1]});
}

Tensor normalize(const Call& n) {
  if (n.integer("order", 2) != 2) unsupported("only the order 2 is supported");
  return l2_normalize(n.x(), reduced_axes(n),
                      n.is_keras2() ? n.number("epsilon", 1e-12) : std::pow(n.number("epsilon", 1e-7), 2));
}

constexpr std::string_view kReduction = "axis keepdims";

constexpr Lowering kMathFunctions[] = {
    {"add", binary<add>, "y"},
    {"subtract", binary<subtract>, "y"},
    {"multiply", binary<multiply>, "y"},
    {"divide true_divide truediv", quotient, "y"},
    {"divide_no_nan", of_one_dtype<divide_no_nan>, "y"},
    {"floor_divide floordiv floor_div", binary<floor_divide>, "y"},
    {"mod floormod", binary<mod>, "y"},
    {"power pow", of_one_dtype<safe_power>, "y"},
    {"maximum", of_one_dtype<first_maximum>, "y"},
    {"minimum", of_one_dtype<first_minimum>, "y"},
    {"squared_difference", [](const Call& n) { return square(binary<subtract>(n)); }, "y"},
    {"arctan2", binary<arctan2>, "y"},
    {"add_n", add_n},
    {"clip clip_by_value", clip_between, "x_min x_max clip_value_min clip_value_max"},

    {"equal", binary<equal>, "y"},
    {"not_equal", binary<not_equal>, "y"},
    {"eq", [](const Call& n) { return equal(n.operand("x"), n.operand("other")); }, "other"},
    {"ne", [](const Call& n) { return not_equal(n.operand("x"), n.operand("other")); }, "other"},
    {"less", binary<less>, "y"},
    {"less_equal", binary<less_equal>, "y"},
    {"greater", binary<greater>, "y"},
    {"greater_equal", binary<greater_equal>, "y"},
    {"logical_and", logical<bitwise_and>, "y"},
    {"logical_or", logical<bitwise_or>, "y"},
    {"logical_xor", logical<bitwise_xor>, "y"},
    {"logical_not", [](const Call& n) { return ~to_tensor(n.graph(), n.x(), DType::boolean); }},
    {"isnan is_nan", unary<isnan>},
    {"isinf is_inf", unary<isinf>},
    {"isfinite is_finite", unary<isfinite>},
    {"where", choose, "x1 x2 y"},

    {"negative", unary<negative>},
    {"abs absolute", unary<abs>},
    {"sign", unary<sign>},
    {"floor", [](const Call& n) { return floor(to_float(n.x())); }},
    {"ceil", [](const Call& n) { return ceil(to_float(n.x())); }},
    {"round", round_to, "decimals"},
    {"square", unary<square>},
    {"sqrt", unary<sqrt>},
    {"rsqrt", [](const Call& n) { return 1 / sqrt(n.x()); }},
    {"reciprocal", [](const Call& n) { return 1 / n.x(); }},
    {"expm1", unary<expm1>},
    {"log", unary<log>},
    {"log1p", unary<log1p>},
    {"log2", [](const Call& n) { return log(n.x()) / std::numbers::ln2; }},
    {"log10", [](const Call& n) { return log(n.x()) / std::numbers::ln10; }},
    {"sin", unary<sin>},
    {"cos", unary<cos>},
    {"tan", unary<tan>},
    {"arcsin asin", unary<arcsin>},
    {"arccos acos", unary<arccos>},
    {"arctan atan", unary<arctan>},
    {"sinh", unary<sinh>},
    {"cosh", unary<cosh>},
    {"arcsinh asinh", unary<arcsinh>},
    {"arccosh acosh", unary<arccosh>},
    {"arctanh atanh", unary<arctanh>},
    {"erf", unary<erf>},
    {"erfc", unary<erfc>},

    {"cast convert_to_tensor", convert, "", keeps_mask_unless_converted},
    {"copy identity", convert},
    {.names = "stop_gradient", .lower = unary<stop_gradient>, .differentiable = Operands::none()},

    {"sum reduce_sum", reduce<sum>, kReduction},
    {"prod reduce_prod", reduce<prod>, kReduction},
    {"mean reduce_mean", reduce<mean>, kReduction},
    {"max amax reduce_max", reduce<max>, kReduction},
    {"min amin reduce_min", reduce<min>, kReduction},
    {"var reduce_variance", reduce<var>, kReduction},
    {"std reduce_std", reduce<deviation>, kReduction},
    {"logsumexp reduce_logsumexp", reduce<logsumexp>, kReduction},
    {"all reduce_all", reduce<all>, kReduction},
    {"any reduce_any", reduce<any>, kReduction},
    {"argmax", search<argmax>, "axis keepdims output_type"},
    {"argmin", search<argmin>, "axis keepdims output_type"},
    {"cumsum", running<running_sum>, "axis exclusive reverse"},
    {"cumprod", running<running_product>, "axis exclusive reverse"},

    {"matmul", multiply_matrices, "b transpose_a transpose_b"},
    {"tensordot", tensor_product, "b axes"},
    {"einsum", contract, "subscripts"},
    {"normalize l2_normalize", normalize, "axis order epsilon"},
};

}  // namespace

Lowerings math_functions() { return kMathFunctions; }

}  // namespace regraft::keras
