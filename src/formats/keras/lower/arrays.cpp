// The functions of keras.ops, and of TensorFlow as Keras 2 records them, that move elements.
#include <algorithm>
#include <charconv>

#include "base/limits.h"
#include "formats/keras/lower/common.h"

namespace regraft::keras {
namespace {

using namespace ops;

/// A list of sizes, some of which may be tensors, under either name.
Sizes sizes_in(const Call& n, std::string_view name, std::string_view other) {
  if (n.tensor(name) || n.tensor(other)) return {n.operand(n.tensor(name) ? name : other)};
  return n.integers(n.whichever({name, other}));
}

/// Reads subscripts as Python spells them. Each question mark takes the next tensor of the argument "key".
class Subscripts {
 public:
  explicit Subscripts(const Call& n) : tensors_(n.tensors("key")) {}

  Subscript parse(std::string_view spelt) {
    if (spelt == "...") return Ellipsis{};
    if (spelt == "None") return NewAxis{};
    const size_t first = spelt.find(':');
    const size_t last = spelt.rfind(':');
    if (first == last) return index_in(spelt);
    const auto bound = [&](std::string_view part) {
      return part.empty() ? std::nullopt : std::optional(index_in(part));
    };
    return Slice{bound(spelt.substr(0, first)), bound(spelt.substr(first + 1, last - first - 1)),
                 last + 1 == spelt.size() ? 1 : number_in(spelt.substr(last + 1))};
  }

 private:
  static int64_t number_in(std::string_view digits) {
    int64_t number = 0;
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), number);
    if (error != std::errc() || end != digits.end()) unsupported("the subscript {} is not supported", quote(digits));
    return number;
  }

  Operand index_in(std::string_view spelt) {
    return spelt == "?" && next_ < tensors_.size() ? Operand(tensors_[next_++]) : number_in(spelt);
  }

  Tensors tensors_;
  size_t next_ = 0;
};

Tensor get_item(const Call& n) {
  Subscripts parser(n);
  std::vector<Subscript> subscripts;
  for (const std::string& spelt : n.words("key")) subscripts.push_back(parser.parse(spelt));
  return index(n.x(), subscripts);
}

Tensor permute_axes(const Call& n) {
  const std::string_view option = n.whichever({"axes", "perm"});
  return n.has(option) ? transpose(n.x(), n.integers(option)) : reverse_axes(n.x());
}

Tensor squeeze_axes(const Call& n) {
  // To TensorFlow, an empty list is as none.
  if (n.has("axis") && !(n.is_keras2() && n.integers("axis").empty())) return squeeze(n.x(), n.integers("axis"));
  return squeeze_all(n.x());
}

template <Tensor (*Join)(const std::vector<Operand>&, int64_t)>
Tensor join(const Call& n) {
  const Tensors xs = n.xs();
  return Join({xs.begin(), xs.end()}, n.integer("axis", 0));
}

/// By a count, by TensorFlow's lengths, or by NumPy's positions.
Tensors split_up(const Call& n) {
  const Tensor x = n.x();
  const int64_t axis = n.integer("axis", 0);
  const std::string_view option = n.whichever({"indices_or_sections", "num_or_size_splits"});
  if (n.array(option).rank() == 0) {
    check_node_count(n.integer(option));
    return split(x, n.integer(option), axis);
  }
  Shape bounds = n.integers(option);
  if (n.is_keras2()) return split_with_rest(x, to_vector(n.graph(), bounds), axis);
  bounds.insert(bounds.begin(), 0);
  bounds.push_back(kPastEnd);
  Tensors parts;
  for (size_t i = 1; i < bounds.size(); ++i) parts.push_back(slice(x, {bounds[i - 1]}, {bounds[i]}, {axis}));
  return parts;
}

Tensors unstack(const Call& n) {
  Tensors parts;
  for (size_t i = 0; i < n.output_count(); ++i) parts.push_back(take(n.x(), i, n.integer("axis", 0)));
  return parts;
}

Tensor repeat_elements(const Call& n) {
  return repeat_each(n.has("axis") ? n.x() : flatten(n.x()), n.integer("repeats"), n.integer("axis", 0));
}

Tensor pad_out(const Call& n) {
  const int rank = n.x().rank();
  Shape widths = n.integers(n.whichever({"pad_width", "paddings"}));
  if (widths.size() == 1) widths.push_back(widths[0]);
  if (widths.size() != 2 && std::ssize(widths) != 2 * rank) fail("{} cannot be padded by {}", n.x()->type(), widths);
  Shape before;
  Shape after;
  for (size_t i = 0; std::ssize(before) < rank; i = (i + 2) % widths.size()) {
    before.push_back(widths[i]);
    after.push_back(widths[i + 1]);
  }
  const std::string mode = to_snake_case(n.word("mode", "constant"));
  if (mode != "constant" && mode != "reflect" && mode != "symmetric")
    unsupported("the mode {} is not supported", quote(mode));
  return pad(n.x(), before, after,
             mode == "constant"  ? PadMode::constant
             : mode == "reflect" ? PadMode::reflect
                                 : PadMode::symmetric,
             n.is_given("constant_values") ? n.operand("constant_values") : Operand(0));
}

Tensor gather(const Call& n) {
  if (n.flag("batch_dims")) unsupported("the option 'batch_dims' is not supported");
  const bool flattens = !n.has("axis") && !n.is_keras2();
  return look_up(n, flattens ? reshape(n.x(), {-1}) : n.x(), n.operand("indices"), n.integer("axis", 0));
}

Tensor one_hot_along(const Call& n) {
  const Tensor ids = to_tensor(n.graph(), n.x(), DType::int64);
  const Tensor y =
      one_hot(ids, n.integer(n.whichever({"num_classes", "depth"})), parse_dtype(n.word("dtype", "float32")));
  return moveaxis(y, -1, n.integer("axis", -1));
}

template <int Value>
Tensor filled(const Call& n) {
  return full(n.graph(), shape_of(n.x()), Value, n.has("dtype") ? parse_dtype(n.word("dtype")) : n.x().dtype());
}

constexpr Lowering kArrayFunctions[] = {
    {"get_item getitem", get_item, "key"},
    {"reshape", [](const Call& n) { return reshape(n.x(), sizes_in(n, "newshape", "shape")); }, "newshape shape"},
    {"broadcast_to", [](const Call& n) { return broadcast_to(n.x(), sizes_in(n, "shape", "shape")); }, "shape"},
    {"tile", [](const Call& n) { return tile(n.x(), sizes_in(n, "repeats", "multiples")); }, "repeats multiples"},
    {"ravel", [](const Call& n) { return reshape(n.x(), {-1}); }},
    {"transpose", permute_axes, "axes perm"},
    {"swapaxes", [](const Call& n) { return swapaxes(n.x(), n.integer("axis1"), n.integer("axis2")); }, "axis1 axis2"},
    {"moveaxis", [](const Call& n) { return moveaxis(n.x(), n.integer("source"), n.integer("destination")); },
     "source destination"},
    {"expand_dims", [](const Call& n) { return expand_dims(n.x(), n.integers("axis")); }, "axis"},
    {"squeeze", squeeze_axes, "axis"},
    {"concatenate concat", join<concatenate>, "axis"},
    {"stack", join<stack>, "axis"},
    {"split", split_up, "indices_or_sections num_or_size_splits axis num"},
    {"unstack", unstack, "num axis"},
    {"flip reverse", [](const Call& n) { return flip(n.x(), n.integers("axis", axis_range(0, n.x().rank()))); },
     "axis"},
    {"roll", [](const Call& n) { return roll(n.x(), n.integer("shift"), n.integer("axis")); }, "shift axis"},
    {"repeat", repeat_elements, "repeats axis"},
    {"pad", pad_out, "constant_values pad_width paddings mode"},
    {"take gather", gather, "indices axis batch_dims"},
    {"take_along_axis", [](const Call& n) { return take_along_axis(n.x(), n.operand("indices"), n.integer("axis")); },
     "indices axis"},
    {"one_hot", one_hot_along, "num_classes depth axis"},
    {"tril", [](const Call& n) { return tril(n.x(), n.integer("k", 0)); }, "k"},
    {"triu", [](const Call& n) { return triu(n.x(), n.integer("k", 0)); }, "k"},
    {.names = "zeros_like", .lower = filled<0>, .differentiable = Operands::none()},
    {.names = "ones_like", .lower = filled<1>, .differentiable = Operands::none()},
    {"shape", [](const Call& n) { return cast(shape_of(n.x()), parse_dtype(n.word("out_type", "int32"))); },
     "out_type"},
};

}  // namespace

Lowerings array_functions() { return kArrayFunctions; }

}  // namespace regraft::keras
