// An optional that is empty is a list of no elements. One that holds a tensor is a list of that tensor, and one that
// holds a sequence has a hole before the elements.
#include "api/arguments.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>

#include "autodiff/gradient.h"
#include "ir/lookup.h"
#include "regraft/message.h"

namespace regraft {
namespace {

bool has_shape(const Array& array, const PartialShape& shape) {
  return !shape || std::ranges::equal(array.shape(), *shape, [](int64_t size, const Dim& wanted) {
    return !wanted.is_static() || wanted.size() == size;
  });
}

}  // namespace

Array conform(const Array& array, const Type& wanted, const std::string& what) {
  if (!array) fail("{} must be {}, but no array was given", what, wanted);
  if (!has_shape(array, wanted.shape))
    fail("{} must have the shape {}, but has {}", what, *wanted.shape, array.shape());
  if (wanted.dtype == array.dtype() || wanted.dtype == DType::unknown) return array;
  if (size_of(wanted.dtype) == 0) unsupported("{} is a {}, which no array can hold", what, wanted);
  if (is_complex(wanted.dtype)) return array.cast(wanted.dtype);
  if (is_complex(array.dtype()))
    fail(Error::Kind::dtype, "{} must be {}, but is {}", what, wanted.dtype, array.dtype());
  // No language has the storage types, so they are fed as floats. Those that do not fit are refused below.
  if (is_float(array.dtype()) && !is_float(wanted.dtype) && !is_storage(wanted.dtype)) {
    fail(Error::Kind::dtype, "{} must be {}, but is {}; floats are never rounded to integers", what, wanted.dtype,
         array.dtype());
  }
  Array converted = array.cast(wanted.dtype);
  const auto same = [](double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); };
  if (!is_float(wanted.dtype) && !std::ranges::equal(converted.to_doubles(), array.to_doubles(), same)) {
    fail(Error::Kind::dtype, "{} must be {}, but has {} values that do not fit", what, wanted.dtype, array.dtype());
  }
  return converted;
}

Container container_of(Tensor tensor) {
  if (const Tensor primal = primal_of(tensor)) return container_of(primal);
  return onnx::recorded_container(tensor);
}

bool is_sequence(Tensor tensor) {
  return ir::expected_type(tensor).is_list() && container_of(tensor) != Container::optional_tensor;
}

Datum to_datum(const ArrayOrSequence& argument, const Type& wanted, Container container, const std::string& what) {
  const Array* array = std::get_if<Array>(&argument);
  if (!wanted.is_list() && array) return {conform(*array, wanted, what)};
  auto list = std::make_shared<List>();
  if (array && !*array && onnx::is_optional(container)) return {.list = list};
  const bool takes_sequence = wanted.is_list() && container != Container::optional_tensor;
  if (takes_sequence && array) unsupported("{} must be a sequence of arrays, which no one array can stand for", what);
  if (!takes_sequence && !array) fail("{} must be one array, but is a sequence", what);

  if (container == Container::optional_sequence) list->emplace_back();
  const Type element{wanted.dtype, wanted.shape};
  for (const Array& given : array ? std::vector{*array} : std::get<std::vector<Array>>(argument)) {
    list->push_back(Datum{conform(given, element, array ? what : "each element of " + what)}.owned().array);
  }
  return {.list = list};
}

Type type_of(const List& list, const Type& wanted, const std::string& what) {
  Type type{wanted.dtype, {}, std::ssize(list)};
  for (const Array& element : list) {
    if (!element) continue;
    const std::optional<Type> joined = join(type, {element.dtype(), Type::of(element).shape, type.length});
    if (!joined) unsupported("{} has elements of several ranks or dtypes, which a sequence cannot hold", what);
    type = *joined;
  }
  if (type.shape || !wanted.shape) return type;
  type.shape.emplace();
  for (const Dim& size : *wanted.shape) type.shape->push_back(size.is_static() ? size : Dim::unknown());
  return type;
}

ArrayOrSequence from_datum(Datum result, const Type& type, Container container) {
  if (!result.list) return std::move(result.array);
  const List& list = *result.list;
  if (onnx::is_optional(container) && list.empty()) return Array();
  const Type element{type.dtype, type.shape};
  std::vector<Array> arrays;
  for (size_t i = container == Container::optional_sequence ? 1 : 0; i < list.size(); ++i) {
    if (!list[i] && !element.is_static()) fail("element {} of a fetched list was never written, and has no shape", i);
    // The program may hold an element too, as a constant or a weight.
    arrays.push_back(list[i] ? list[i].clone() : Array::zeros(type.dtype, element.static_shape()));
  }
  return container == Container::optional_tensor ? ArrayOrSequence(arrays[0]) : std::move(arrays);
}

}  // namespace regraft
