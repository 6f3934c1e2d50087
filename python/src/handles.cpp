// Tensor and Node.
#include <variant>

#include "bindings.h"
#include "held.h"
#include "regraft/message.h"

namespace regraft::python {
namespace {

using namespace nb::literals;
using Self = const Held<Tensor>&;

ops::Subscript to_subscript(nb::handle source) {
  if (source.is_none()) return ops::NewAxis{};
  if (nb::isinstance<nb::ellipsis>(source)) return ops::Ellipsis{};
  if (!nb::isinstance<nb::slice>(source)) return from_python<ops::Operand>(source);
  return ops::Slice{unless_none<ops::Operand>(source.attr("start")), unless_none<ops::Operand>(source.attr("stop")),
                    unless_none<int64_t>(source.attr("step")).value_or(1)};
}

Tensor get_item(Self x, As<"Subscript | tuple[Subscript, ...]"> key) {
  if (!nb::isinstance<nb::tuple>(key)) return ops::index(x, {to_subscript(key)});
  std::vector<ops::Subscript> subscripts;
  for (const nb::handle item : key) subscripts.push_back(to_subscript(item));
  return ops::index(x, subscripts);
}

Returns<"Iterator[Tensor]"> iterate(Self x) {
  const Dims dims = x.shape().value_or(Dims{});
  if (dims.empty() || !dims[0].is_static()) {
    fail(Error::Kind::dtype, "cannot iterate over {}, which has no first axis of known length", Tensor(x));
  }
  Tensors rows;
  for (int64_t i = 0; i < dims[0].size(); ++i) rows.push_back(ops::take(x, i));
  return nb::iter(to_python(rows));
}

[[noreturn]] void refuse_value(Tensor x) {
  fail(Error::Kind::dtype, "the tensor {} is symbolic and has no value yet; use Graph.run, ops.where or ops.cond", x);
}

/// `x == 0` would be a plain False, which `where` and `*` would take without a word.
nb::object is_same(nb::handle self, nb::handle other) {
  if (is_tensor(other)) return nb::bool_(self.is(other));
  if (nb::isinstance<nb::int_>(other) || nb::isinstance<nb::float_>(other) || PyComplex_Check(other.ptr()) ||
      nb::hasattr(other, "__array_interface__"))
    fail(Error::Kind::dtype,
         "== and != ask whether two tensors are the same one; for values use ops.equal or ops.not_equal");
  return nb::borrow(Py_NotImplemented);
}

/// Makes a function of `ops` a method. If `spread`, `x.method(a, b)` means `function(x, (a, b))`.
void bind_method(nb::class_<Held<Tensor>>& type, const char* name, nb::handle function, bool spread = false) {
  const auto call = [ function, spread ](nb::handle self, const nb::args& arguments,
                                         const nb::kwargs& keywords) -> Returns<"Tensor"> {
    if (spread && arguments.size() > 1) return function(self, arguments, **keywords);
    return function(self, *arguments, **keywords);
  };
  type.def(name, call);
}

void bind_operators(nb::class_<Held<Tensor>>& type) {
  using Binary = Tensor (*)(const ops::Operand&, const ops::Operand&);
  struct Operator {
    const char* name;
    const char* reflected;
    Binary function;
  };
  // Python reflects comparisons itself.
  const Operator operators[] = {
      {"__add__", "__radd__", ops::add},
      {"__sub__", "__rsub__", ops::subtract},
      {"__mul__", "__rmul__", ops::multiply},
      {"__truediv__", "__rtruediv__", ops::divide},
      {"__floordiv__", "__rfloordiv__", ops::floor_divide},
      {"__mod__", "__rmod__", ops::mod},
      {"__pow__", "__rpow__", ops::power},
      {"__matmul__", "__rmatmul__", ops::matmul},
      {"__and__", "__rand__", ops::bitwise_and},
      {"__or__", "__ror__", ops::bitwise_or},
      {"__xor__", "__rxor__", ops::bitwise_xor},
      {"__lshift__", "__rlshift__", ops::left_shift},
      {"__rshift__", "__rrshift__", ops::right_shift},
      {"__lt__", nullptr, ops::less},
      {"__le__", nullptr, ops::less_equal},
      {"__gt__", nullptr, ops::greater},
      {"__ge__", nullptr, ops::greater_equal},
  };
  for (const Operator& entry : operators) {
    const Binary function = entry.function;
    type.def(entry.name, [function](Self x, const ops::Operand& other) { return function(x, other); });
    if (!entry.reflected) continue;
    type.def(entry.reflected, [function](Self x, const ops::Operand& other) { return function(other, x); });
  }
  type.def("__neg__", [](Self x) { return ops::negative(x); })
      .def("__pos__", [](Self x) { return Tensor(x); })
      .def("__abs__", [](Self x) { return ops::abs(x); })
      .def("__invert__", [](Self x) { return ops::invert(x); })
      .def("__eq__", is_same, "other"_a.none())
      .def("__getitem__", get_item, "key"_a.none())
      .def("__iter__", iterate)
      .def("__bool__", [](Self x) -> bool { refuse_value(x); })
      .def("__array__", [](Self x, const nb::args&, const nb::kwargs&) { refuse_value(x); });
  // Makes NumPy leave `array * tensor` to the tensor.
  type.attr("__array_ufunc__") = nb::none();
}

void bind_tensor(nb::module_& module, const nb::module_& ops) {
  auto type = public_class<Held<Tensor>>(module, "Tensor", "A symbolic value in a graph. `==` is identity.");
  const auto rank = [](Self x) -> Returns<"int | None"> { return x.has_rank() ? to_python(x.rank()) : nb::none(); };
  const auto represent = [](Self x) { return to_printable(text("<Tensor {}>", Tensor(x))); };
  type.def_prop_ro("name", &Tensor::name)
      .def_prop_ro("shape", &Tensor::shape, "A size, a name or None for each axis; None if the rank is unknown.")
      .def_prop_ro("dtype", &Tensor::dtype, "A NumPy dtype, or the name of one that NumPy lacks.")
      .def_prop_ro("ndim", rank, "None if the rank is unknown.")
      .def_prop_ro("graph", &Tensor::graph)
      .def_prop_ro("node", &Tensor::node, "The node that produces this tensor.")
      .def_prop_ro("consumers", &Tensor::consumers, "The nodes that read this tensor.")
      .def_prop_ro("value", &Tensor::value, "A copy of the current contents of a weight or a constant.")
      .def_prop_ro(
          "T", [](nb::handle self) -> Returns<"Tensor"> { return self.attr("transpose")(); })
      .def_prop_ro("real", [](Self z) { return ops::real(z); })
      .def_prop_ro("imag", [](Self z) { return ops::imag(z); })
      .def("__repr__", represent);
  bind_operators(type);
  bind_method(type, "astype", ops.attr("cast"));
  bind_method(type, "flatten", ops.attr("ravel"));
  for (const char* name : {"sum", "prod", "mean", "var", "std", "max", "min", "all", "any", "argmax", "argmin", "clip",
                           "ravel", "squeeze", "conj"}) {
    bind_method(type, name, ops.attr(name));
  }
  for (const char* name : {"reshape", "transpose"}) bind_method(type, name, ops.attr(name), true);
}

void bind_node(nb::module_& module) {
  const auto represent = [](const Held<Node>& node) {
    return to_printable(text("<Node {} ({} {})>", quote(node.name()), node.dialect(), node.op()));
  };
  public_class<Held<Node>>(module, "Node", "An operation, with the op, name and attributes that its file gave it.")
      .def_prop_ro("name", &Node::name)
      .def_prop_ro("op", &Node::op)
      .def_prop_ro("dialect", &Node::dialect, "'onnx', 'tf', 'keras' or 'core'.")
      .def_prop_ro("inputs", &Node::inputs, "An omitted optional input is None.")
      .def_prop_ro("outputs", &Node::outputs)
      .def_prop_ro("control_inputs", &Node::control_inputs, "Nodes that must run first.")
      .def_prop_ro(
          "attrs", [](const Held<Node>& node) -> Returns<"dict[str, Any]"> { return to_python(node.attrs()); })
      .def_prop_ro("graph", &Node::graph)
      .def("__repr__", represent);
}

}  // namespace

void bind_handles(nb::module_& module, const nb::module_& ops) {
  bind_tensor(module, ops);
  bind_node(module);
}

}  // namespace regraft::python
