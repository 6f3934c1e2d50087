// An optional that is empty is a list of no elements. One that holds a tensor is a list of that tensor, and one that
// holds a sequence has a hole before the elements.
#include "api/sequences.h"

#include <memory>
#include <utility>

#include "api/function.h"
#include "autodiff/gradient.h"
#include "ir/lookup.h"
#include "regraft/message.h"

namespace regraft {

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
