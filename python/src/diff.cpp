// diff and convert, and what they return.
#include "regraft/diff.h"

#include <algorithm>

#include "data.h"
#include "device.h"
#include "regraft/convert.h"
#include "regraft/message.h"
#include "regraft/named.h"

namespace regraft::python {
namespace {

using namespace nb::literals;

/// With the graph that keeps its tensor valid.
struct HeldComparison : Comparison {
  Graph graph = tensor.graph();
};

Diff compare(const Graph& a, As<"Graph | Mapping[str, ArrayLike]"> b, FeedDict feeds, Float rtol, Float atol,
             bool outputs_only, DeviceName device) {
  const DiffOptions options{.feeds = to_feeds(a, feeds),
                            .rtol = unless_none<double>(rtol),
                            .atol = unless_none<double>(atol),
                            .outputs_only = outputs_only,
                            .device = to_device_name(device)};
  return is_mapping(b) ? diff(a, to_named_arrays(b, "b"), options) : diff(a, from_python<Graph>(b), options);
}

Returns<"Diff | Any"> convert_model(nb::handle source, Path target, Str format, Int opset, Keys outputs, FeedDict feeds,
                                    bool verify, Float rtol, Float atol, DeviceName device, const nb::kwargs& loading) {
  const std::string device_name = to_device_name(device);
  const bool is_loaded = nb::isinstance<Held<Graph>>(source);
  if (is_loaded && loading.size() > 0)
    fail(Error::Kind::dtype, "convert takes {} only to load a source, and this is a graph",
         nb::str(loading.keys()).c_str());
  const auto graph = from_python<Graph>(is_loaded ? nb::borrow(source)
                                                  : nb::module_::import_("regraft").attr("load")(source, **loading));
  ConvertOptions options{.load = {.signature = unless_none<std::string>(loading.get("signature", nb::none()))},
                         .format = unless_none<std::string>(format),
                         .verify = verify,
                         .feeds = to_feeds(graph, feeds),
                         .rtol = unless_none<double>(rtol),
                         .atol = unless_none<double>(atol),
                         .device = device_name};
  if (is_mapping(outputs)) {
    options.outputs = to_named_tensors(graph, outputs, "outputs");
  } else if (!outputs.is_none()) {
    options.outputs.emplace();
    for (const nb::object& key : one_or_many(outputs))
      options.outputs->emplace_back(to_name(key), to_tensor(graph, key));
  }
  if (!opset.is_none())
    options.opset = static_cast<int>(std::clamp<int64_t>(from_python<int64_t>(opset), INT32_MIN, INT32_MAX));
  const std::optional<Diff> result = convert(graph, to_path(target), options);
  return result ? nb::cast(*result, nb::rv_policy::copy) : nb::none();
}

void bind_comparison(nb::module_& module) {
  using Self = const HeldComparison&;
  public_class<HeldComparison>(module, "Comparison", "A tensor of one model, beside its counterpart in another.")
      .def_prop_ro(
          "tensor", [](Self self) { return self.tensor; }, "The first model's.")
      .def_prop_ro("name", [](Self self) { return self.name; })
      .def_prop_ro(
          "other_name", [](Self self) { return self.other_name; }, "Its counterpart's.")
      .def_prop_ro(
          "op", [](Self self) { return self.tensor.node().op(); }, "The op that computes it.")
      .def_prop_ro("value", [](Self self) { return self.value; })
      .def_prop_ro(
          "other_value", [](Self self) { return self.other_value; }, "In the axis order of `value`.")
      .def_prop_ro(
          "error", [](Self self) { return self.error; },
          "`max(abs(a - b))`. Infinite if the shapes differ, or if only one side has a NaN.")
      .def_prop_ro(
          "position", [](Self self) -> Returns<"tuple[int, ...]"> { return nb::tuple(to_python(self.position)); },
          "The element where the error is largest.")
      .def_prop_ro(
          "tolerance", [](Self self) { return self.tolerance; }, "`atol + rtol * max(abs(a))`.")
      .def_prop_ro(
          "is_random", [](Self self) { return self.is_random; },
          "Whether it changes on every run, so that only the shapes count.")
      .def_prop_ro(
          "differs", [](Self self) { return self.differs(); }, "Whether the error is above the tolerance.")
      .def("__repr__", [](Self self) { return to_printable(to_string(self)); });
}

void bind_result(nb::module_& module) {
  using Self = const Diff&;
  const auto list_of = [](std::vector<Comparison> Diff::*member) {
    return [member](Self self) -> Returns<"list[Comparison]"> {
      nb::list list;
      for (const Comparison& each : self.*member) list.append(HeldComparison{each});
      return list;
    };
  };
  const auto first = [](Self self) -> Returns<"Comparison | None"> {
    return self.first() ? nb::cast(HeldComparison{*self.first()}) : nb::none();
  };
  const auto feeds = [](Self self) { return to_feed_dict(self.feeds); };
  public_class<Diff>(module, "Diff", "How two models compare. It is true if they differ, and prints as a report.")
      .def_prop_ro("first", first, "The earliest tensor that differs, or None.")
      .def_prop_ro("tensors", list_of(&Diff::tensors), "In the order in which they are computed, outputs included.")
      .def_prop_ro("outputs", list_of(&Diff::outputs))
      .def_prop_ro("weights", list_of(&Diff::weights),
                   "Stored tensors of one name. They explain a difference, but are not one in themselves.")
      .def_prop_ro(
          "unmatched", [](Self self) -> Returns<"list[str]"> { return to_python(self.unmatched); },
          "The outputs or recorded names that have no counterpart.")
      .def_prop_ro("feeds", feeds, "What the first model was run on.")
      .def("__bool__", [](Self self) { return self.first() != nullptr; })
      .def("__repr__", [](Self self) { return to_printable(to_string(self)); });
}

}  // namespace

void bind_diff(nb::module_& module) {
  bind_comparison(module);
  bind_result(module);
  module.def("diff", compare, "a"_a, "b"_a.none(), optional("feeds"), nb::kw_only(), optional("rtol"), optional("atol"),
             "outputs_only"_a = false, "device"_a.none() = "cpu",
             "Compares the tensors of a graph with those of another on the same inputs, or with recorded arrays.");
  module.def("convert", convert_model, "source"_a, "target"_a, nb::kw_only(), optional("format"), optional("opset"),
             optional("outputs"), optional("feeds"), "verify"_a = true, optional("rtol"), optional("atol"),
             "device"_a.none() = "cpu", "load_options"_a,
             "Saves a Graph, or what `load` takes, if a copy that is read back has the same outputs. Returns that "
             "comparison, or None without `verify`.");
  module.def(
      "with_channels_last",
      [](const Graph& model, const nb::args& names) {
        std::vector<std::string> keys;
        for (const nb::handle name : names) keys.emplace_back(nb::str(name).c_str());
        return with_channels_last(model, keys);
      },
      "model"_a, "names"_a, "A copy of the model in which the inputs and outputs of these names have axis 1 last.");
  const auto generate = [](const Graph& graph, Keys outputs, FeedDict feeds) {
    return to_feed_dict(
        generate_feeds(graph, outputs.is_none() ? values_of(graph.outputs()) : to_tensors(graph, one_or_many(outputs)),
                       to_feeds(graph, feeds)));
  };
  module.def("generate_feeds", generate, "graph"_a, optional("outputs"), optional("feeds"),
             "`feeds`, with random arrays that the graph runs on for its other inputs.");
  module.def(
      "check_save", [](const Graph& graph, Path path) { check_save(graph, to_path(path)); }, "graph"_a, "path"_a,
      "Raises what `graph.save(path)` would, and leaves nothing behind.");
}

}  // namespace regraft::python
