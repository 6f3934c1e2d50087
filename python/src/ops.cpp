// regraft.ops: the functions of regraft/ops.h, with NumPy's names and defaults.
#include <nanobind/stl/optional.h>

#include <algorithm>
#include <limits>
#include <numeric>

#include "bindings.h"
#include "regraft/message.h"
#include "tree.h"

namespace regraft::python {
namespace {

using namespace nb::literals;
using ops::Axes;
using ops::Operand;
using ops::Sizes;

template <class Function>
struct Entry {
  const char* name;
  Function* function;
  const char* doc = "";
};

constexpr Entry<Tensor(Tensor)> kUnary[] = {
    {"negative", ops::negative},
    {"abs", ops::abs},
    {"sign", ops::sign},
    {"floor", ops::floor},
    {"ceil", ops::ceil},
    {"round", ops::round, "Halves go to the even neighbour."},
    {"square", ops::square},
    {"sqrt", ops::sqrt},
    {"exp", ops::exp},
    {"expm1", ops::expm1},
    {"log", ops::log},
    {"log2", ops::log2},
    {"log10", ops::log10},
    {"log1p", ops::log1p},
    {"sin", ops::sin},
    {"cos", ops::cos},
    {"tan", ops::tan},
    {"arcsin", ops::arcsin},
    {"arccos", ops::arccos},
    {"arctan", ops::arctan},
    {"sinh", ops::sinh},
    {"cosh", ops::cosh},
    {"tanh", ops::tanh},
    {"arcsinh", ops::arcsinh},
    {"arccosh", ops::arccosh},
    {"arctanh", ops::arctanh},
    {"erf", ops::erf, "The error function."},
    {"erfc", ops::erfc, "`1 - erf(x)`, without its rounding."},
    {"real", ops::real},
    {"imag", ops::imag},
    {"conj", ops::conj},
    {"angle", ops::angle},
    {"isnan", ops::isnan},
    {"isinf", ops::isinf},
    {"isfinite", ops::isfinite},
    {"invert", ops::invert},
    {"identity", ops::identity, "A new tensor with the same value, whose gradient can be asked for separately."},
    {"stop_gradient", ops::stop_gradient, "The same value, through which no gradient flows."},
    {"relu", ops::relu, "`maximum(x, 0)`, with a gradient of 0 at 0."},
    {"sigmoid", ops::sigmoid, "`1 / (1 + exp(-x))`."},
    {"softplus", ops::softplus, "`log(1 + exp(x))`."},
    {"shape_of", ops::shape_of, "The shape at run time, as an int64 vector."},
    {"zeros_like", ops::zeros_like},
    {"ones_like", ops::ones_like},
    {"argwhere", ops::argwhere},
};

constexpr Entry<Tensor(const Operand&, const Operand&)> kBinary[] = {
    {"add", ops::add},
    {"subtract", ops::subtract},
    {"multiply", ops::multiply},
    {"divide", ops::divide, "Integers are divided as float32."},
    {"floor_divide", ops::floor_divide},
    {"mod", ops::mod, "Has the sign of `b`, as Python's `%`."},
    {"fmod", ops::fmod, "Has the sign of `a`, as C's `%`."},
    {"power", ops::power},
    {"maximum", ops::maximum, "NaN wins. At a tie each side gets half of the gradient."},
    {"minimum", ops::minimum, "NaN wins. At a tie each side gets half of the gradient."},
    {"arctan2", ops::arctan2},
    {"equal", ops::equal},
    {"not_equal", ops::not_equal},
    {"less", ops::less},
    {"less_equal", ops::less_equal},
    {"greater", ops::greater},
    {"greater_equal", ops::greater_equal},
    {"bitwise_and", ops::bitwise_and},
    {"bitwise_or", ops::bitwise_or},
    {"bitwise_xor", ops::bitwise_xor},
    {"left_shift", ops::left_shift},
    {"right_shift", ops::right_shift},
    {"matmul", ops::matmul},
};

constexpr Entry<Tensor(const Operand&, const Operand&)> kLogical[] = {
    {"logical_and", ops::bitwise_and},
    {"logical_or", ops::bitwise_or},
    {"logical_xor", ops::bitwise_xor},
};

constexpr Entry<Tensor(Tensor, const ops::Over&, bool)> kReductions[] = {
    {"sum", ops::sum, "Booleans and integers of under 32 bits give int64. Every other dtype is kept."},
    {"prod", ops::prod},
    {"max", ops::max, "Equal maxima share the gradient."},
    {"min", ops::min, "Equal minima share the gradient."},
    {"mean", ops::mean},
    {"var", ops::var, "Divides by the count, not by one less."},
    {"norm", ops::norm, "The Euclidean norm. Its gradient at zero is zero."},
    {"logsumexp", ops::logsumexp, "`log(sum(exp(x)))`, without its overflow."},
    {"all", ops::all},
    {"any", ops::any},
};

constexpr Entry<Tensor(Tensor, int64_t)> kAlongLastAxis[] = {
    {"softmax", ops::softmax, "`exp(x)`, scaled to add up to 1 along the axis."},
    {"log_softmax", ops::log_softmax, "`log(softmax(x))`, without its underflow."},
    {"sort", ops::sort, "Ascending, with NaN last."},
    {"argsort", ops::argsort, "Ascending and stable, with NaN last."},
};

/// NumPy's second names.
constexpr std::pair<const char*, const char*> kAliases[] = {
    {"absolute", "abs"}, {"concat", "concatenate"}, {"conjugate", "conj"},
    {"pow", "power"},    {"remainder", "mod"},      {"shape", "shape_of"},
};

Axes every_axis(Tensor x) {
  Axes axes(x.rank());
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

Tensor ravel(Tensor x) { return ops::reshape(x, {-1}); }

/// An axis of None means the flattened tensor.
std::pair<Tensor, int64_t> along(Tensor x, nb::handle axis) {
  if (axis.is_none()) return {ravel(x), 0};
  return {x, from_python<int64_t>(axis)};
}

Operand truth(const Operand& x) {
  if (x.literal()) return x.literal().cast(DType::boolean);
  return x.tensor().dtype() == DType::boolean ? x.tensor() : ops::cast(x.tensor(), DType::boolean);
}

Tensor clip(const Operand& x, As<"Operand"> min, As<"Operand"> max) {
  const std::optional<Operand> low = unless_none<Operand>(min);
  const std::optional<Operand> high = unless_none<Operand>(max);
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if ((low && high) || (x.tensor() && is_float(x.tensor().dtype()))) {
    return ops::clip(x, low.value_or(-kInfinity), high.value_or(kInfinity));
  }
  // An infinite bound would turn integers into floats.
  return low ? ops::maximum(x, *low) : ops::minimum(x, high.value_or(x));
}

void bind_elementwise(nb::module_& module) {
  for (const auto& entry : kUnary) module.def(entry.name, entry.function, "x"_a, entry.doc);
  for (const auto& entry : kBinary) module.def(entry.name, entry.function, "a"_a, "b"_a, entry.doc);
  for (const auto& entry : kLogical) {
    const auto call = [&entry](const Operand& a, const Operand& b) { return entry.function(truth(a), truth(b)); };
    module.def(entry.name, call, "a"_a, "b"_a);
  }
  const auto logical_not = [](Tensor x) { return ops::invert(truth(x).tensor()); };
  const auto where = [](const Operand& condition, const Operand& x, const Operand& y) {
    return ops::where(truth(condition), x, y);
  };
  module.def("logical_not", logical_not, "x"_a)
      .def("clip", clip, "x"_a, optional("min"), optional("max"), "`x` gets the gradient wherever min <= x <= max.")
      .def("where", where, "condition"_a, "x"_a, "y"_a)
      .def("cast", ops::cast, "x"_a, "dtype"_a, "Floats saturate at an integer type's limits, and NaN becomes 0.")
      .def("complex", ops::complex, "real"_a, "imag"_a, "From its real and imaginary parts.")
      .def("gelu", ops::gelu, "x"_a, "approximate"_a = false,
           "As PyTorch's. `approximate` takes the form with `tanh`.");
}

void bind_reductions(nb::module_& module) {
  for (const auto& entry : kReductions) {
    module.def(entry.name, entry.function, "x"_a, optional("axis"), "keepdims"_a = false, entry.doc);
  }
  const auto deviation = [](Tensor x, const ops::Over& over, bool keepdims) {
    const Tensor variance = ops::var(x, over, keepdims);
    const Tensor is_flat = ops::equal(variance, 0);
    return ops::where(is_flat, 0, ops::sqrt(ops::where(is_flat, 1, variance)));
  };
  module.def("std", deviation, "x"_a, optional("axis"), "keepdims"_a = false,
             "The square root of `var`. Its gradient at zero is zero.");
  for (const auto& entry : kAlongLastAxis) module.def(entry.name, entry.function, "x"_a, "axis"_a = -1, entry.doc);
  for (const auto& entry : {Entry<decltype(ops::argmax)>{"argmax", ops::argmax}, {"argmin", ops::argmin}}) {
    const auto call = [function = entry.function](Tensor x, Int axis, bool keepdims) {
      if (!axis.is_none()) return function(x, from_python<int64_t>(axis), keepdims);
      const Tensor position = function(ravel(x), 0, false);
      return keepdims ? ops::expand_dims(position, every_axis(x)) : position;
    };
    module.def(entry.name, call, "x"_a, optional("axis"), "keepdims"_a = false);
  }
  for (const auto& entry : {Entry<decltype(ops::cumsum)>{"cumsum", ops::cumsum}, {"cumprod", ops::cumprod}}) {
    const auto call = [function = entry.function](Tensor x, Int axis) { return std::apply(function, along(x, axis)); };
    module.def(entry.name, call, "x"_a, optional("axis"));
  }
  const auto top_k = [](Tensor x, const Operand& k, int64_t axis) {
    const auto [values, indices] = ops::top_k(x, k, axis);
    return nb::make_tuple(values, indices);
  };
  module.def("top_k", top_k, "x"_a, "k"_a, "axis"_a = -1, "The values and indices of the k largest, largest first.");
}

Tensor transpose(Tensor x, Ints axes) {
  if (!axes.is_none()) return ops::transpose(x, from_python<Axes>(axes));
  const Axes order = every_axis(x);
  return ops::transpose(x, {order.rbegin(), order.rend()});
}

Tensor squeeze(Tensor x, Ints axis) {
  if (!axis.is_none()) return ops::squeeze(x, from_python<Axes>(axis));
  Axes axes = every_axis(x);
  std::erase_if(axes, [dims = x.shape().value()](int64_t candidate) { return dims[candidate] != 1; });
  return ops::squeeze(x, axes);
}

Tensors split(Tensor x, As<"Sizes"> sections, int64_t axis) {
  if (!is_collection(sections) && nb::cast<int>(nb::getattr(sections, "ndim", nb::int_(0))) == 0) {
    return ops::split(x, from_python<int64_t>(sections), axis);
  }
  constexpr int kMostAxes = 64;
  const int rank = x.has_rank() ? x.rank() : kMostAxes;
  if (axis < -rank || axis >= rank) fail("axis {} is out of range for {}", axis, x);
  std::vector<ops::Subscript> subscripts(std::abs(axis) + 1, ops::Slice{});
  if (axis < 0) subscripts[0] = ops::Ellipsis{};
  auto& part = std::get<ops::Slice>(subscripts[axis < 0 ? 1 : axis]);
  Tensors parts;
  for (const nb::handle end : sections) {
    part = {part.stop, from_python<Operand>(end)};
    parts.push_back(ops::index(x, subscripts));
  }
  part = {part.stop};
  parts.push_back(ops::index(x, subscripts));
  return parts;
}

/// NumPy's names, and PyTorch's.
ops::PadMode pad_mode_named(const std::string& name, const char* what) {
  const std::string own = name == "replicate" ? "edge" : name == "circular" ? "wrap" : name;
  return choose<ops::PadMode>(own, {"constant", "edge", "reflect", "symmetric", "wrap"}, what);
}

Tensor pad(Tensor x, As<"Sizes | Sequence[Sizes]"> pad_width, const std::string& mode, const Operand& value) {
  // NumPy broadcasts pad_width to a (before, after) pair for each axis.
  const auto members = [](nb::handle source) {
    return one_or_many(nb::hasattr(source, "tolist") ? source.attr("tolist")() : nb::borrow(source));
  };
  std::vector<nb::object> rows = members(pad_width);
  if (std::ranges::none_of(rows, is_collection)) rows = {nb::borrow(pad_width)};
  if (rows.size() == 1) rows.assign(x.rank(), nb::object(rows[0]));
  std::vector<Operand> before;
  std::vector<Operand> after;
  for (const nb::object& row : rows) {
    const std::vector<nb::object> pair = members(row);
    if (pair.empty() || pair.size() > 2) fail("pad_width must be a number, a pair, or a pair for each axis");
    before.push_back(from_python<Operand>(pair.front()));
    after.push_back(from_python<Operand>(pair.back()));
  }
  return ops::pad(x, Sizes(before), Sizes(after), pad_mode_named(mode, "mode"), value);
}

void bind_shapes(nb::module_& module) {
  const auto flip = [](Tensor x, Ints axis) {
    return ops::flip(x, axis.is_none() ? every_axis(x) : from_python<Axes>(axis));
  };
  const auto roll = [](Tensor x, const Operand& shift, Int axis) {
    if (!axis.is_none()) return ops::roll(x, shift, from_python<int64_t>(axis));
    return ops::reshape(ops::roll(ravel(x), shift, 0), ops::shape_of(x));
  };
  const auto arange = [](const Operand& start, As<"Operand"> stop, const Operand& step) {
    return stop.is_none() ? ops::arange(0, start, step) : ops::arange(start, from_python<Operand>(stop), step);
  };
  module.def("dim_of", ops::dim_of, "x"_a, "axis"_a, "One size at run time, as an int64 scalar.")
      .def("reshape", ops::reshape, "x"_a, "shape"_a)
      .def("ravel", ravel, "x"_a)
      .def("broadcast_to", ops::broadcast_to, "x"_a, "shape"_a)
      .def("transpose", transpose, "x"_a, optional("axes"))
      .def("swapaxes", ops::swapaxes, "x"_a, "axis1"_a, "axis2"_a)
      .def("moveaxis", ops::moveaxis, "x"_a, "source"_a, "destination"_a)
      .def("expand_dims", ops::expand_dims, "x"_a, "axis"_a)
      .def("squeeze", squeeze, "x"_a, optional("axis"), "With no axis, drops those that are known to have size 1.")
      .def("concatenate", ops::concatenate, "arrays"_a, "axis"_a = 0)
      .def("stack", ops::stack, "arrays"_a, "axis"_a = 0)
      .def("split", split, "x"_a, "indices_or_sections"_a, "axis"_a = 0)
      .def("tile", ops::tile, "x"_a, "reps"_a)
      .def("flip", flip, "x"_a, optional("axis"))
      .def("roll", roll, "x"_a, "shift"_a, optional("axis"))
      .def("pad", pad, "x"_a, "pad_width"_a, "mode"_a = "constant", "constant_values"_a = 0, "A negative width crops.")
      .def("full_like", ops::full_like, "x"_a, "fill_value"_a)
      .def("arange", arange, "start"_a, optional("stop"), "step"_a = 1, "At least one argument must be a tensor.");
}

void bind_indexing(nb::module_& module) {
  const auto take = [](Tensor x, const Operand& indices, Int axis) {
    const auto [source, chosen] = along(x, axis);
    return ops::take(source, indices, chosen);
  };
  module.def("take", take, "x"_a, "indices"_a, optional("axis"))
      .def("take_along_axis", ops::take_along_axis, "x"_a, "indices"_a, "axis"_a = -1)
      .def("scatter", ops::scatter, "input"_a, "dim"_a, "index"_a, "src"_a,
           "As PyTorch's. Of several writes to one place, the last wins.")
      .def("scatter_add", ops::scatter_add, "input"_a, "dim"_a, "index"_a, "src"_a, "As PyTorch's.")
      .def("one_hot", ops::one_hot, "indices"_a, "depth"_a, "dtype"_a = "float32",
           "Appends an axis of length `depth`. An index outside [0, depth) gives a row of zeros.")
      .def("tril", ops::tril, "x"_a, "k"_a = 0)
      .def("triu", ops::triu, "x"_a, "k"_a = 0);
}

/// One number stands for all the spatial axes of `x`, and None for the default.
Shape per_axis(nb::handle source, const Operand& x) {
  if (source.is_none()) return {};
  Shape numbers = from_python<Shape>(source);
  if (numbers.size() != 1) return numbers;
  const int rank = x.literal() ? x.literal().rank() : x.tensor().rank();
  return Shape(std::max(rank - 2, 1), numbers[0]);
}

Tensor resize(Tensor x, const Sizes& sizes, const std::string& method, Ints axes, bool align_corners, bool antialias) {
  const auto kind = choose<ops::Interpolation>(method, {"nearest", "linear", "cubic"}, "method");
  return ops::resize(x, sizes, {kind, unless_none<Axes>(axes), align_corners, antialias});
}

void bind_products(nb::module_& module) {
  const auto einsum = [](const std::string& equation, const nb::args& operands) {
    return ops::einsum(equation, from_python<std::vector<Operand>>(operands));
  };
  const auto conv = [](const Operand& x, const Operand& weights, Ints strides, Ints padding, Ints dilations,
                       int64_t groups) {
    const Operand& ranked = x.tensor() && x.tensor().has_rank() ? x : weights;
    const ops::Sliding sliding{per_axis(strides, ranked), per_axis(padding, ranked), per_axis(dilations, ranked)};
    return ops::conv(x, weights, sliding, groups);
  };
  module.def("einsum", einsum, "subscripts"_a, "operands"_a)
      .def("conv", conv, "x"_a, "weights"_a, optional("strides"), optional("padding"), optional("dilations"),
           "groups"_a = 1, "Cross-correlates [batch, channels, ...] with [filters, channels / groups, kernel...].")
      .def("resize", resize, "x"_a, "sizes"_a, "method"_a = "linear", optional("axes"), "align_corners"_a = false,
           "antialias"_a = false,
           "As PyTorch's `interpolate`, over `axes`: by default the last ones. `\"nearest\"` is its "
           "`\"nearest-exact\"`.");
  for (const auto& entry : {Entry<decltype(ops::max_pool)>{"max_pool", ops::max_pool}, {"avg_pool", ops::avg_pool}}) {
    const auto call = [function = entry.function](Tensor x, Ints kernel, Ints strides, Ints padding, Ints dilations) {
      return function(x, per_axis(kernel, x), {per_axis(strides, x), per_axis(padding, x), per_axis(dilations, x)});
    };
    module.def(entry.name, call, "x"_a, "kernel"_a, optional("strides"), optional("padding"), optional("dilations"),
               "Pools [batch, channels, ...]. Strides default to the kernel's size, and padding is not counted.");
  }
}

using Count = std::optional<int64_t>;
using MaybeOperand = std::optional<Operand>;

Tensor stft(Tensor x, int64_t n_fft, Count hop_length, Count win_length, const MaybeOperand& window, bool center,
            const std::string& pad_mode, bool normalized, std::optional<bool> onesided, bool return_complex) {
  const ops::PadMode mode = pad_mode_named(pad_mode, "pad_mode");
  const Tensor z = ops::stft(x, n_fft, {hop_length, win_length, window, center, mode, normalized, onesided});
  return return_complex ? z : ops::stack({ops::real(z), ops::imag(z)}, -1);
}

Tensor istft(Tensor z, int64_t n_fft, Count hop_length, Count win_length, const MaybeOperand& window, bool center,
             bool normalized, std::optional<bool> onesided, const MaybeOperand& length, bool return_complex) {
  return ops::istft(z, n_fft,
                    {hop_length, win_length, window, center, {}, normalized, onesided, length, return_complex});
}

void bind_signals(nb::module_& module) {
  constexpr Entry<decltype(ops::fft)> kTransforms[] = {
      {"fft", ops::fft}, {"ifft", ops::ifft}, {"rfft", ops::rfft}, {"irfft", ops::irfft}};
  for (const auto& entry : kTransforms) {
    const auto call = [function = entry.function](Tensor x, const MaybeOperand& n, int64_t axis,
                                                  const std::optional<std::string>& norm) {
      return function(x, n, axis,
                      choose<ops::FftNorm>(norm.value_or("backward"), {"backward", "ortho", "forward"}, "norm"));
    };
    module.def(entry.name, call, "a"_a, optional("n"), "axis"_a = -1, optional("norm"), "As NumPy's.");
  }
  module
      .def("stft", stft, "input"_a, "n_fft"_a, optional("hop_length"), optional("win_length"), optional("window"),
           "center"_a = true, "pad_mode"_a = "reflect", "normalized"_a = false, optional("onesided"),
           "return_complex"_a = true, "As PyTorch's: from [..., samples] to [..., frequencies, frames].")
      .def("istft", istft, "input"_a, "n_fft"_a, optional("hop_length"), optional("win_length"), optional("window"),
           "center"_a = true, "normalized"_a = false, optional("onesided"), optional("length"),
           "return_complex"_a = false, "As PyTorch's.");
}

template <Tensor (*Draw)(const Graph&, const Sizes&, const Operand&, const Operand&, DType)>
Tensor draw(const Sizes& shape, const Operand& a, const Operand& b, DType dtype, const std::optional<Graph>& graph) {
  if (graph) return Draw(*graph, shape, a, b, dtype);
  std::vector<Operand> arguments = shape.parts();
  arguments.insert(arguments.end(), {a, b});
  for (const Operand& argument : arguments) {
    if (argument.tensor()) return Draw(argument.tensor().graph(), shape, a, b, dtype);
  }
  fail("no argument is a tensor, so say which graph the numbers are for, with graph=");
}

Node assign(As<"Tensor | Sequence[Tensor]"> variable, As<"Operand | Sequence[Operand]"> value) {
  if (!is_collection(variable)) return ops::assign(from_python<Tensor>(variable), from_python<Operand>(value));
  Tensors variables;
  for (const nb::object& each : one_or_many(variable)) variables.push_back(from_python<Tensor>(each));
  return ops::assign(variables, from_python<std::vector<Operand>>(value));
}

Returns<"Any"> vmap(As<"Callable[..., Any]"> function, const nb::args& xs) {
  constexpr const char* kChanged = "the function of a vmap must return tensors, nested alike each time";
  const auto tensors_in = [&](const Tree& tree, nb::handle source) {
    Tensors tensors;
    for (const nb::object& leaf : tree.flatten(source, kChanged)) tensors.push_back(from_python<Tensor>(leaf));
    return tensors;
  };
  const Tree arguments(xs);
  nb::object result;
  const auto call = [&](const Tensors& rows) {
    result = function(*arguments.rebuild(rows));
    return tensors_in(Tree(result), result);
  };
  const Tensors stacked = ops::vmap(call, tensors_in(arguments, xs));
  return Tree(result).rebuild(stacked);
}

void bind_state(nb::module_& module) {
  module
      .def("random_uniform", draw<ops::random_uniform>, "shape"_a, "low"_a = 0, "high"_a = 1, "dtype"_a = "float32",
           optional("graph"), "New numbers in [low, high) for each run. Give `graph` if no argument is a tensor.")
      .def("random_normal", draw<ops::random_normal>, "shape"_a, "mean"_a = 0, "std"_a = 1, "dtype"_a = "float32",
           optional("graph"), "New numbers for each run. Give `graph` if no argument is a tensor.")
      .def("assign", assign, "variable"_a, "value"_a,
           "A run that fetches the node stores the value at its end. Lists make one node for several variables.");
}

}  // namespace

void bind_ops(nb::module_& module) {
  bind_elementwise(module);
  bind_reductions(module);
  bind_shapes(module);
  bind_indexing(module);
  bind_products(module);
  bind_signals(module);
  bind_state(module);
  module.def("vmap", vmap, "f"_a, "xs"_a, "The stacked results of `f` for each row of `xs`.");
  for (const auto& [alias, name] : kAliases) module.attr(alias) = module.attr(name);
}

}  // namespace regraft::python
