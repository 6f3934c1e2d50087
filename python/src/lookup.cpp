// Arguments that may be given by name.
#include "bindings.h"

namespace regraft::python {

Tensor to_tensor(const Graph& graph, nb::handle source) {
  if (is_tensor(source)) return from_python<Tensor>(source);
  if (!nb::isinstance<nb::str>(source)) reject(source, "a regraft Tensor or the name of one");
  return graph[from_python<std::string>(source)];
}

Tensors to_tensors(const Graph& graph, const std::vector<nb::object>& items) {
  Tensors tensors;
  for (const nb::object& item : items) tensors.push_back(to_tensor(graph, item));
  return tensors;
}

NamedTensors to_named_tensors(const Graph& graph, nb::handle mapping, const char* what) {
  NamedTensors tensors;
  for (const auto& [name, tensor] : items_of(mapping, what))
    tensors.emplace_back(from_python<std::string>(name), to_tensor(graph, tensor));
  return tensors;
}

Tensor to_tensor_like(Graph& graph, nb::handle source, Tensor like) {
  if (is_tensor(source) || nb::isinstance<nb::str>(source)) return to_tensor(graph, source);
  const Array value = to_stored(source);
  const bool converts = is_inexact(like.dtype()) || (is_integer(like.dtype()) && is_integer(value.dtype()));
  return graph.constant(converts ? from_python<Array>(source).cast(like.dtype()) : value);
}

Fetch to_fetch(const Graph& graph, nb::handle source) {
  if (is_tensor(source)) return from_python<Tensor>(source);
  if (is_node(source)) return from_python<Node>(source);
  if (!nb::isinstance<nb::str>(source)) reject(source, "a regraft Tensor, a Node or a name to fetch");
  const auto name = from_python<std::string>(source);
  if (!graph.contains(name)) {
    // A step such as `train_op` has no output to bear its name.
    for (const Node node : graph.nodes()) {
      if (node.name() == name) return node;
    }
  }
  return graph[name];
}

}  // namespace regraft::python
