// The edits of a Graph, and the ways to pick and to see its nodes.
#include <algorithm>

#include "bindings.h"
#include "data.h"
#include "regraft/message.h"
#include "tree.h"

namespace regraft::python {
namespace {

using namespace nb::literals;
using Self = Held<Graph>&;

Node to_node(const Graph& graph, nb::handle source) {
  if (nb::isinstance<nb::str>(source)) return graph.node(from_python<std::string>(source));
  if (!is_node(source)) reject(source, "a regraft Node (tensor.node, for a tensor's) or the name of one");
  return from_python<Node>(source);
}

std::vector<Node> to_nodes(const Graph& graph, const std::vector<nb::object>& items) {
  std::vector<Node> nodes;
  for (const nb::object& item : items) nodes.push_back(to_node(graph, item));
  return nodes;
}

template <class T>
std::vector<T> list_of(const std::vector<nb::object>& items) {
  std::vector<T> values;
  for (const nb::object& item : items) values.push_back(from_python<T>(item));
  return values;
}

Attribute to_attribute(nb::handle value) {
  const nb::module_ numpy = nb::module_::import_("numpy");
  if (nb::isinstance<nb::str>(value)) return from_python<std::string>(value);
  if (value.is_type() || nb::isinstance(value, numpy.attr("dtype"))) return from_python<DType>(value);
  const std::vector<nb::object> items = one_or_many(value);
  if (!items.empty() && nb::isinstance<nb::str>(items[0])) return list_of<std::string>(items);
  if (items.empty()) return Shape();

  const Array array = from_python<Array>(value);
  if (nb::isinstance(value, numpy.attr("ndarray")) || array.rank() > 1) return array;
  if (array.rank() == 1) return is_float(array.dtype()) ? Attribute(array.to_doubles()) : array.to_integers();
  if (array.dtype() == DType::boolean) return array.values<bool>()[0];
  return is_float(array.dtype()) ? Attribute(array.to_doubles()[0]) : array.to_integers()[0];
}

std::vector<Node> select(Self graph, Strs op, const std::string& scope, const std::string& pattern) {
  SelectOptions options{.scope = scope, .pattern = pattern};
  if (!op.is_none()) options.ops = list_of<std::string>(one_or_many(op));
  return graph.select(options);
}

std::string to_dot(Self graph, Int depth, As<"NodeKey | Iterable[NodeKey]"> highlight) {
  const std::vector<nb::object> chosen = one_or_many(highlight);
  DotOptions options{.highlight = to_nodes(graph, chosen)};
  if (!depth.is_none()) options.depth = static_cast<int>(std::clamp<int64_t>(from_python<int64_t>(depth), -1, 1 << 20));
  return graph.to_dot(options);
}

/// Turns arguments into tensors. The constants that arrays become are removed again if the edit is refused.
class StandIns {
 public:
  explicit StandIns(Graph& graph) : graph_(graph) {}

  Tensor operator()(nb::handle source, Tensor like) {
    const Tensor tensor = to_tensor_like(graph_, source, like);
    if (!is_tensor(source) && !nb::isinstance<nb::str>(source)) constants_.push_back(tensor.node());
    return tensor;
  }

  template <class Edit>
  auto during(const Edit& edit) {
    try {
      return edit();
    } catch (const Error&) {
      if (!constants_.empty()) graph_.remove(constants_);
      throw;
    }
  }

 private:
  Graph& graph_;
  std::vector<Node> constants_;
};

void replace(Self graph, Key old, As<"Operand"> replacement) {
  const Tensor replaced = to_tensor(graph, old);
  StandIns stand_in(graph);
  stand_in.during([&] { graph.replace(replaced, stand_in(replacement, replaced)); });
}

Tensor insert(Self graph, Key after, const nb::callable& function) {
  // The result could be all that keeps another graph alive until the library has refused it.
  nb::object held;
  return graph.insert(to_tensor(graph, after), [&](Tensor x) { return from_python<Tensor>(held = function(x)); });
}

void rename(Self graph, As<"Key | Node"> subject, const std::string& name) {
  Fetch found = to_fetch(graph, subject);
  // A node's name also finds its first output.
  if (const Tensor* tensor = std::get_if<Tensor>(&found); tensor && nb::isinstance<nb::str>(subject)) {
    const auto old_name = from_python<std::string>(subject);
    if (tensor->name() != old_name && tensor->node().name() == old_name) found = tensor->node();
  }
  std::visit([&](auto handle) { graph.rename(handle, name); }, found);
}

int64_t prune(Self graph, As<"Fetches"> keep) {
  const std::vector<nb::object> items = one_or_many(keep);
  std::vector<Fetch> kept;
  for (const nb::object& item : items) kept.push_back(to_fetch(graph, item));
  return graph.prune(kept);
}

void set_batch_size(Self graph, As<"None | int | str"> size, Keys inputs) {
  const Dim first = from_python<PartialShape>(nb::make_tuple(size)).value()[0];
  graph.set_batch_size(first, inputs.is_none() ? Tensors() : to_tensors(graph, one_or_many(inputs)));
}

NamedTensors replace_head(Self graph, int64_t classes, uint64_t seed) { return graph.replace_head(classes, seed); }

int64_t fold_batch_norms(Self graph, const std::string& into) {
  if (into != "previous" && into != "next") fail("expected 'previous' or 'next', got {}", quote(into));
  return graph.fold_batch_norms(into == "next" ? FoldInto::next : FoldInto::previous);
}

void override_gradient(Self graph, NodeKey node, As<"Literal['stop', 'straight_through'] | GradientRule"> rule) {
  if (nb::isinstance<nb::str>(rule)) {
    const auto word = from_python<std::string>(rule);
    if (word != "stop" && word != "straight_through")
      fail("expected 'stop', 'straight_through' or a function, got {}", quote(word));
    return graph.override_gradient(to_node(graph, node),
                                   word == "stop" ? GradientOverride::stop : GradientOverride::straight_through);
  }
  if (!PyCallable_Check(rule.ptr())) reject(rule, "'stop', 'straight_through' or a function");
  std::vector<nb::object> held;
  graph.override_gradient(to_node(graph, node), to_gradient_rule(rule, held));
}

nb::object copy_with(Self graph, As<"Fetches"> targets, As<"Mapping[Any, Operand]"> replacements,
                     const std::string& scope) {
  const Tree tree(targets);
  const std::vector<nb::object> leaves = tree.flatten(targets, "the targets changed while they were read");
  StandIns stand_in(graph);
  return stand_in.during([&] {
    std::vector<std::pair<Tensor, Tensor>> pairs;
    for (const auto& [key, value] : items_of(replacements, "replacements")) {
      const Tensor old = to_tensor(graph, key);
      pairs.emplace_back(old, stand_in(value, old));
    }
    return tree.rebuild(graph.copy_with(to_tensors(graph, leaves), pairs, scope));
  });
}

Tensor make_input(Self graph, Key tensor, As<"Shape"> shape, As<"DTypeLike"> dtype, Str name) {
  return graph.make_input(to_tensor(graph, tensor), {from_python<PartialShape>(shape), unless_none<DType>(dtype),
                                                     unless_none<std::string>(name).value_or("")});
}

/// The arguments of a function that have no default.
size_t arity_of(const nb::callable& function) {
  const nb::object signature = nb::module_::import_("inspect").attr("signature")(function);
  size_t count = 0;
  for (const nb::handle parameter : signature.attr("parameters").attr("values")()) {
    const nb::object kind = parameter.attr("kind");
    const bool is_positional =
        kind.equal(parameter.attr("POSITIONAL_ONLY")) || kind.equal(parameter.attr("POSITIONAL_OR_KEYWORD"));
    count += is_positional && parameter.attr("default").is(parameter.attr("empty")) ? 1 : 0;
  }
  return count;
}

int64_t rewrite(Self graph, const nb::callable& pattern, const nb::callable& replacement) {
  // A result could be all that keeps another graph alive until the library has refused it.
  nb::object held;
  const auto call = [&](const nb::callable& function, const Tensors& operands) {
    held = function(*nb::tuple(to_python(operands)));
    return held.is_none() ? Tensor() : from_python<Tensor>(held);
  };
  const auto trace = [&](const Tensors& operands) {
    try {
      return call(pattern, operands);
    } catch (const nb::python_error& error) {
      // The pattern is tried on types that it may not be meant for.
      if (!error.matches(PyExc_Exception)) throw;
      fail("{}: {}", nb::str(error.type().attr("__name__")).c_str(), escaped(nb::str(error.value()).c_str()));
    }
  };
  const size_t arity = arity_of(pattern);
  // A function of `ops` has no signature to read.
  const size_t own = nb::hasattr(replacement, "__code__") && arity_of(replacement) > 0 ? arity_of(replacement) : arity;
  return graph.rewrite({arity, trace}, {own, [&](const Tensors& operands) { return call(replacement, operands); }});
}

int64_t simplify(Self graph, FeedDict feeds, bool verify, Float rtol, Float atol) {
  return graph.simplify({verify, to_feeds(graph, feeds), unless_none<double>(rtol), unless_none<double>(atol)});
}

/// The handles in a Body do not keep their graph alive.
struct HeldBody : Body {
  Graph graph;
};

Returns<"list[Body]"> bodies(Self graph, NodeKey node) {
  nb::list list;
  for (Body& body : graph.bodies(to_node(graph, node))) list.append(HeldBody{std::move(body), graph});
  return list;
}

}  // namespace

void bind_body(nb::module_& module) {
  using Held = const HeldBody&;
  public_class<HeldBody>(module, "Body", "A subgraph of a loop or a branch, as it was when it was asked for.")
      .def_prop_ro("name", [](Held body) { return body.name; })
      .def_prop_ro("nodes", [](Held body) { return body.nodes; })
      .def_prop_ro(
          "inputs", [](Held body) { return body.inputs; }, "What it captures comes last.")
      .def_prop_ro("outputs", [](Held body) { return body.outputs; })
      .def("__repr__",
           [](Held body) { return to_printable(text("<Body {} of {} nodes>", quote(body.name), body.nodes.size())); });
}

void bind_edits(nb::class_<Held<Graph>>& type) {
  const auto set_input = [](Self graph, NodeKey node, int64_t index, Key value) {
    graph.set_input(to_node(graph, node), index, to_tensor(graph, value));
  };
  const auto set_attr = [](Self graph, NodeKey node, const std::string& name, As<"ArrayLike | DTypeLike"> value) {
    graph.set_attr(to_node(graph, node), name, to_attribute(value));
  };
  const auto remove_attr = [](Self graph, NodeKey node, const std::string& name) {
    graph.remove_attr(to_node(graph, node), name);
  };
  const auto remove = [](Self graph, As<"NodeKey | Iterable[NodeKey]"> nodes) {
    graph.remove(to_nodes(graph, one_or_many(nodes)));
  };
  const auto bypass = [](Self graph, NodeKey node, int64_t input) { graph.bypass(to_node(graph, node), input); };
  const auto draw = [](nb::handle self) { return nb::module_::import_("regraft._notebook").attr("svg_of")(self); };

  type.def("select", select, optional("op"), "scope"_a = "", "pattern"_a = "",
           "The nodes with one of these ops, under this scope, and with this regular expression in their names.")
      .def("to_dot", to_dot, optional("depth"), "highlight"_a = nb::tuple(),
           "A picture in Graphviz's language, with one box for the nodes whose names share `depth` leading parts.")
      .def("_repr_svg_", draw)
      .def("replace", replace, "old"_a.none(), "new"_a.none(), "Makes the readers of `old` read `new`.")
      .def("insert", insert, "after"_a.none(), "function"_a,
           "Puts `function(after)` between a tensor and its readers, and returns it.")
      .def("set_input", set_input, "node"_a.none(), "index"_a, "value"_a.none(), "Changes one edge.")
      .def("set_attr", set_attr, "node"_a.none(), "name"_a, "value"_a.none(), "Sets an attribute of a file's node.")
      .def("remove_attr", remove_attr, "node"_a.none(), "name"_a, "Lets an attribute have its default.")
      .def("rename", rename, "subject"_a.none(), "name"_a, "Renames a tensor or a node.")
      .def("remove", remove, "nodes"_a.none(), "Removes nodes that nothing else reads.")
      .def("bypass", bypass, "node"_a.none(), "input"_a = 0,
           "Removes a node, and hands one of its inputs to the readers of its first output.")
      .def("prune", prune, "keep"_a = nb::tuple(),
           "Removes the nodes that neither the outputs nor `keep` need, and returns how many.")
      .def("inline_calls", &Graph::inline_calls, "Replaces calls of functions by their bodies, and returns how many.")
      .def("bodies", bodies, "node"_a.none(), "The subgraphs of a loop or a branch.")
      .def("fold_branches", &Graph::fold_branches,
           "Replaces each branch whose condition is a constant by the side that it takes, and returns how many.")
      .def("make_input", make_input, "tensor"_a.none(), optional("shape"), optional("dtype"), optional("name"),
           "Puts a new input in the place of any tensor, and removes what served only to compute that.")
      .def("rewrite", rewrite, "pattern"_a, "replacement"_a,
           "Puts `replacement` wherever the graph computes `pattern`, and returns how often. Both are functions of "
           "tensors, and the second may decline with None.")
      .def("simplify", simplify, optional("feeds"), nb::kw_only(), "verify"_a = true, optional("rtol"),
           optional("atol"),
           "Makes the graph smaller for inference, if its outputs stay the same. Returns how many nodes fewer it has.")
      .def("set_batch_size", set_batch_size, "size"_a.none(), optional("inputs"),
           "Sets the first size of the inputs. None or a string is a dynamic size.")
      .def("replace_head", replace_head, "classes"_a, nb::kw_only(), "seed"_a = 0,
           "Puts a fresh layer with so many outputs in the place of the last linear one, and returns its weights.")
      .def("fold_batch_norms", fold_batch_norms, "into"_a = "previous",
           "Folds batch norms into the 'previous' or the 'next' convolution or matrix product, and returns how many.")
      .def(
          "override_gradient", override_gradient, "node"_a.none(), "rule"_a.none(),
          "`rule` is 'stop', 'straight_through', or `rule(inputs, outputs, grads)`, which gives the inputs' gradients.")
      .def("copy_with", copy_with, "targets"_a.none(), "replacements"_a, "scope"_a = "",
           "Computes `targets` a second time, with the values of `replacements` standing in for its keys.");
}

}  // namespace regraft::python
