#pragma once

#include <cstdlib>

#include "convert.h"
#include "held.h"
#include "typed.h"

namespace regraft::python {

void bind_ops(nb::module_& module);
void bind_nn(nb::module_& module);
void bind_control_flow(nb::module_& module);
/// Tensor and Node. Tensor's methods are functions of `ops`, which must be bound first.
void bind_handles(nb::module_& module, const nb::module_& ops);
/// Graph, Graft and Function.
void bind_graph(nb::module_& module);
/// The registration of ops, and `ops.kernel`.
void bind_custom(nb::module_& module, nb::module_& ops);
void bind_diff(nb::module_& module);
void bind_explain(nb::module_& module);
void bind_limits(nb::module_& module);
/// Linear, and `Graph.linear_layers`.
void bind_linear_layers(nb::module_& module);
void bind_lora(nb::module_& module);
void bind_losses(nb::module_& module);
void bind_optim(nb::module_& module);
void bind_train(nb::module_& module);

/// A tensor, or the name of one in `graph`.
Tensor to_tensor(const Graph& graph, nb::handle source);

/// The edits of a Graph, beyond adding to it.
void bind_edits(nb::class_<Held<Graph>>& type);
void bind_body(nb::module_& module);
void bind_derivatives(nb::class_<Held<Graph>>& type);

/// Calls `rule(inputs, outputs, grads)`, whose results it puts in `held`. Both must outlive it.
GradientRule to_gradient_rule(nb::handle rule, std::vector<nb::object>& held);

Tensors to_tensors(const Graph& graph, const std::vector<nb::object>& items);
/// From a dict of tensors or of their names. None is an empty one.
NamedTensors to_named_tensors(const Graph& graph, nb::handle mapping, const char* what);
/// A tensor, a name, or an array to make a constant of for use in place of `like`.
Tensor to_tensor_like(Graph& graph, nb::handle source, Tensor like);
/// A tensor, a node, or the name of either.
Fetch to_fetch(const Graph& graph, nb::handle source);

/// For signatures: an argument that may be left out.
inline auto optional(const char* name) { return nb::arg(name).none() = nb::none(); }

/// A class that users know as `regraft.<name>`.
template <class T>
nb::class_<T> public_class(nb::module_& module, const char* name, const char* doc) {
  nb::class_<T> type(module, name, doc, nb::is_weak_referenceable());
  // The stubs must declare it where it is bound.
  if (!std::getenv("NB_STUBGEN")) type.attr("__module__") = "regraft";
  return type;
}

}  // namespace regraft::python
