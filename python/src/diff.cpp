// diff, and what it returns.
#include "regraft/diff.h"

#include "bindings.h"
#include "regraft/message.h"

namespace regraft::python {
namespace {

using namespace nb::literals;

/// A result, and the graph that keeps its tensors valid.
template <class T>
struct WithGraph : T {
  Graph graph;
};
using HeldComparison = WithGraph<Comparison>;
using HeldDiff = WithGraph<Diff>;

HeldDiff compare(const Graph& a, As<"Graph | Mapping[str, ArrayLike]"> b, FeedDict feeds, Float rtol, Float atol,
                 bool outputs_only) {
  DiffOptions options{
      .rtol = unless_none<double>(rtol), .atol = unless_none<double>(atol), .outputs_only = outputs_only};
  for (const auto& [key, value] : items_of(feeds, "feeds"))
    options.feeds.emplace_back(to_tensor(a, key), from_python<Array>(value));
  if (!is_mapping(b)) return {diff(a, from_python<Graph>(b), options), a};
  NamedArrays recorded;
  for (const auto& [name, value] : items_of(b, "b")) {
    recorded.emplace_back(from_python<std::string>(name), from_python<Array>(value));
  }
  return {diff(a, recorded, options), a};
}

void bind_comparison(nb::module_& module) {
  using Self = const HeldComparison&;
  public_class<HeldComparison>(module, "Comparison", "A tensor of one model, beside its counterpart in another.")
      .def_prop_ro("tensor", [](Self self) { return self.tensor; })
      .def_prop_ro("name", [](Self self) { return self.name; })
      .def_prop_ro("other_name", [](Self self) { return self.other_name; })
      .def_prop_ro("op", [](Self self) { return self.tensor.node().op(); })
      .def_prop_ro("value", [](Self self) { return self.value; })
      .def_prop_ro("other_value", [](Self self) { return self.other_value; })
      .def_prop_ro("error", [](Self self) { return self.error; })
      .def_prop_ro(
          "position", [](Self self) -> Returns<"tuple[int, ...]"> { return nb::tuple(to_python(self.position)); })
      .def_prop_ro("tolerance", [](Self self) { return self.tolerance; })
      .def_prop_ro("is_random", [](Self self) { return self.is_random; })
      .def_prop_ro("differs", [](Self self) { return self.differs(); })
      .def("__repr__", [](Self self) { return to_printable(to_string(self)); });
}

void bind_result(nb::module_& module) {
  using Self = const HeldDiff&;
  const auto list_of = [](std::vector<Comparison> Diff::*member) {
    return [member](Self self) -> Returns<"list[Comparison]"> {
      nb::list list;
      for (const Comparison& each : self.*member) list.append(HeldComparison{each, self.graph});
      return list;
    };
  };
  const auto first = [](Self self) -> Returns<"Comparison | None"> {
    return self.first() ? nb::cast(HeldComparison{*self.first(), self.graph}) : nb::none();
  };
  const auto feeds = [](Self self) -> Returns<"dict[Tensor, Array]"> {
    nb::dict arrays;
    for (const auto& [tensor, array] : self.feeds) arrays[to_python(tensor)] = to_python(array);
    return arrays;
  };
  public_class<HeldDiff>(module, "Diff", "How two models compare. It is true if they differ, and prints as a report.")
      .def_prop_ro("first", first, "The earliest tensor that differs, or None.")
      .def_prop_ro("tensors", list_of(&Diff::tensors), "In the order in which they are computed, outputs included.")
      .def_prop_ro("outputs", list_of(&Diff::outputs))
      .def_prop_ro("weights", list_of(&Diff::weights))
      .def_prop_ro(
          "unmatched", [](Self self) -> Returns<"list[str]"> { return to_python(self.unmatched); })
      .def_prop_ro("feeds", feeds, "What the first model was run on.")
      .def("__bool__", [](Self self) { return self.first() != nullptr; })
      .def("__repr__", [](Self self) { return to_printable(to_string(self)); });
}

}  // namespace

void bind_diff(nb::module_& module) {
  bind_comparison(module);
  bind_result(module);
  module.def("diff", compare, "a"_a, "b"_a.none(), optional("feeds"), nb::kw_only(), optional("rtol"), optional("atol"),
             "outputs_only"_a = false,
             "Compares the tensors of a graph with those of another on the same inputs, or with recorded arrays.");
}

}  // namespace regraft::python
