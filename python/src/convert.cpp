#include "convert.h"

#include <algorithm>

#include "held.h"
#include "regraft/message.h"

namespace regraft::python {
namespace {

nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

nb::object decode(const std::string& bytes, const char* errors) {
  return checked(PyUnicode_DecodeUTF8(bytes.data(), static_cast<Py_ssize_t>(bytes.size()), errors));
}

/// Lets an array stand for a list of numbers.
nb::object unpack(nb::handle source) {
  return nb::hasattr(source, "tolist") ? source.attr("tolist")() : nb::borrow(source);
}

template <class Handle>
Handle unwrap(nb::handle source, const char* expected) {
  if (!nb::isinstance<Held<Handle>>(source) || !nb::inst_ready(source)) reject(source, expected);
  return *nb::inst_ptr<Held<Handle>>(source);
}

/// Whether this is a list such as `[0, n - 1]`, which stands for its members stacked.
bool holds_tensors(nb::handle source) {
  return (nb::isinstance<nb::list>(source) || nb::isinstance<nb::tuple>(source)) &&
         std::ranges::any_of(one_or_many(source), is_tensor);
}

/// For a framework's own tensor or operation, which is easily taken for the one of the same name in a loaded model.
std::string advice_on(nb::handle object, std::string_view module) {
  const std::string_view package = module.substr(0, module.find('.'));
  if (package != "tensorflow" && package != "keras" && package != "torch" && package != "onnx") return "";
  // An eager tensor has no name.
  const nb::object name = nb::getattr(object, "name", nb::none());
  const std::string key = nb::isinstance<nb::str>(name) ? quote(from_python<std::string>(name)) : "name";
  return text(", which is {}'s own; look up regraft's with graph[{}] or graph.node({})", package, key, key);
}

const char* class_for(Error::Kind kind) {
  switch (kind) {
    case Error::Kind::invalid: return "InvalidError";
    case Error::Kind::dtype: return "DTypeError";
    case Error::Kind::not_found: return "NotFoundError";
    case Error::Kind::missing_file: return "MissingFileError";
    case Error::Kind::file: return "FileError";
    case Error::Kind::unsupported:
    case Error::Kind::needs_constant: return "UnsupportedError";
    case Error::Kind::memory: return "OutOfMemoryError";
  }
  return "Error";
}

void set_error(Error::Kind kind, const std::string& message) {
  const nb::object type = nb::module_::import_("regraft._errors").attr(class_for(kind));
  PyErr_SetObject(type.ptr(), to_printable(message).ptr());
}

}  // namespace

template <>
std::string from_python(nb::handle source) {
  if (!nb::isinstance<nb::str>(source)) reject(source, "a string");
  const auto bytes =
      nb::borrow<nb::bytes>(checked(PyUnicode_AsEncodedString(source.ptr(), "utf-8", "surrogateescape")));
  return {bytes.c_str(), bytes.size()};
}

template <>
int64_t from_python(nb::handle source) {
  const nb::object index = nb::steal(PyNumber_Index(source.ptr()));
  PyErr_Clear();
  int64_t number = 0;
  if (!index.is_valid() || !nb::try_cast(index, number)) reject(source, "a 64-bit integer");
  return number;
}

template <>
double from_python(nb::handle source) {
  double number = 0;
  if (!nb::try_cast(source, number)) reject(source, "a number");
  return number;
}

template <>
Shape from_python(nb::handle source) {
  Shape numbers;
  for (const nb::object& item : one_or_many(unpack(source))) numbers.push_back(from_python<int64_t>(item));
  return numbers;
}

template <>
PartialShape from_python(nb::handle source) {
  if (source.is_none()) return std::nullopt;
  Dims dims;
  for (const nb::object& size : one_or_many(unpack(source))) {
    if (size.is_none()) {
      dims.push_back(Dim::unknown());
    } else if (nb::isinstance<nb::str>(size)) {
      dims.emplace_back(from_python<std::string>(size));
    } else {
      dims.emplace_back(from_python<int64_t>(size));
    }
  }
  return dims;
}

template <>
Tensor from_python(nb::handle source) {
  return unwrap<Tensor>(source, "a regraft Tensor");
}

template <>
Node from_python(nb::handle source) {
  return unwrap<Node>(source, "a regraft Node");
}

template <>
Graph from_python(nb::handle source) {
  return unwrap<Graph>(source, "a regraft Graph, such as regraft.load returns");
}

template <>
ops::Operand from_python(nb::handle source) {
  if (is_tensor(source)) return from_python<Tensor>(source);
  if (holds_tensors(source)) return ops::stack(from_python<std::vector<ops::Operand>>(source));
  return from_python<Array>(source);
}

template <>
std::vector<ops::Operand> from_python(nb::handle source) {
  if (!is_collection(source)) reject(source, "a list of tensors");
  std::vector<ops::Operand> operands;
  for (const nb::object& item : one_or_many(source)) operands.push_back(from_python<ops::Operand>(item));
  return operands;
}

template <>
ops::Sizes from_python(nb::handle source) {
  std::vector<ops::Operand> parts;
  for (const nb::object& part : one_or_many(source)) {
    if (part.is_none() || nb::isinstance<nb::str>(part)) {
      fail("a size must be an integer or a tensor; ops.shape_of(x) and ops.dim_of(x, axis) give dynamic ones");
    }
    parts.push_back(from_python<ops::Operand>(part));
  }
  return ops::Sizes(std::move(parts));
}

template <>
ops::Over from_python(nb::handle source) {
  return source.is_none() ? ops::Over() : ops::Over(from_python<Shape>(source));
}

nb::object to_python(const std::string& text) { return decode(text, "surrogateescape"); }
nb::str to_printable(const std::string& text) { return nb::borrow<nb::str>(decode(text, "backslashreplace")); }

nb::object to_python(const PartialShape& shape) {
  if (!shape) return nb::none();
  nb::list sizes;
  for (const Dim& size : *shape) {
    const std::optional<std::string> name = size.name();
    sizes.append(size.is_static() ? to_python(size.size()) : name ? to_python(*name) : nb::none());
  }
  return nb::tuple(sizes);
}

nb::object to_python(Tensor tensor) { return tensor ? Held<Tensor>::object_for(tensor, tensor.graph()) : nb::none(); }
nb::object to_python(Node node) { return Held<Node>::object_for(node, node.graph()); }
nb::object to_python(const std::vector<Node>& nodes) {
  return nodes.empty() ? nb::list() : Held<Node>::list_for(nodes, nodes[0].graph());
}
nb::object to_python(const Graph& graph) { return Held<Graph>::object_for(graph, graph); }

nb::object to_python(const NamedTensors& tensors) {
  nb::dict dict;
  for (const auto& [name, tensor] : tensors) dict[to_python(name)] = to_python(tensor);
  return dict;
}

nb::object to_python(const Attributes& attrs) {
  nb::dict dict;
  for (const auto& [name, value] : attrs) {
    dict[to_python(name)] = std::visit([](const auto& held) { return to_python(held); }, value);
  }
  return dict;
}

nb::object to_python(ArrayOrSequence value) {
  if (Array* array = std::get_if<Array>(&value)) return to_python(std::move(*array));
  nb::list list;
  for (Array& element : std::get<std::vector<Array>>(value)) list.append(to_python(std::move(element)));
  return list;
}

bool is_tensor(nb::handle source) { return nb::isinstance<Held<Tensor>>(source); }
bool is_node(nb::handle source) { return nb::isinstance<Held<Node>>(source); }

bool is_mapping(nb::handle source) {
  if (nb::isinstance<nb::list>(source) || nb::isinstance<nb::tuple>(source)) return false;
  return nb::isinstance<nb::dict>(source) || (is_collection(source) && nb::hasattr(source, "items"));
}

bool is_collection(nb::handle source) {
  if (nb::isinstance<nb::list>(source) || nb::isinstance<nb::tuple>(source)) return true;
  if (is_tensor(source) || nb::isinstance<nb::str>(source) || nb::isinstance<nb::bytes>(source)) return false;
  return PyType_GetSlot(Py_TYPE(source.ptr()), Py_tp_iter) && !nb::hasattr(source, "__array__");
}

std::vector<nb::object> one_or_many(nb::handle source) {
  if (!is_collection(source)) return {nb::borrow(source)};
  std::vector<nb::object> items;
  const nb::object members = is_mapping(source) ? source.attr("values")() : nb::borrow(source);
  for (const nb::handle item : members) items.push_back(nb::borrow(item));
  return items;
}

std::vector<std::pair<nb::object, nb::object>> items_of(nb::handle mapping, const char* what) {
  if (mapping.is_none()) return {};
  if (!is_mapping(mapping)) fail(Error::Kind::dtype, "{} must be a dict, got {}", what, describe(mapping));
  const nb::dict dict = nb::isinstance<nb::dict>(mapping) ? nb::borrow<nb::dict>(mapping)
                                                          : nb::borrow<nb::dict>(nb::dict().type()(mapping));
  std::vector<std::pair<nb::object, nb::object>> items;
  for (const auto& [key, value] : dict) items.emplace_back(nb::borrow(key), nb::borrow(value));
  return items;
}

std::string describe(nb::handle object) {
  if (object.is_none()) return "None (which is what gradients gives where no path leads from x to y)";
  if (nb::isinstance<nb::str>(object)) return "the string " + quote(from_python<std::string>(object));
  if (is_tensor(object) && nb::inst_ready(object)) return "the tensor " + to_string(from_python<Tensor>(object));
  if (is_node(object) && nb::inst_ready(object)) return "the node " + quote(from_python<Node>(object).name());
  const auto module = from_python<std::string>(object.type().attr("__module__"));
  const auto name = from_python<std::string>(object.type().attr("__qualname__"));
  return "an object of type " + (module == "builtins" ? name : module + "." + name) + advice_on(object, module);
}

void reject(nb::handle object, const char* expected) {
  fail(Error::Kind::dtype, "expected {}, got {}", expected, describe(object));
}

void translate(const std::exception_ptr& exception) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    set_error(error.kind(), error.what());
  } catch (const std::bad_alloc&) {
    set_error(Error::Kind::memory, "out of memory");
  }
}

std::string to_path(nb::handle source) {
  if (!nb::isinstance<nb::str>(source) && !nb::hasattr(source, "__fspath__")) reject(source, "a path");
  const auto bytes = nb::cast<nb::bytes>(nb::module_::import_("os").attr("fsencode")(source));
  std::string path(bytes.c_str(), bytes.size());
  if (path.find('\0') != std::string::npos) fail("the path {} contains a null character", quote(path));
  return path;
}

}  // namespace regraft::python
