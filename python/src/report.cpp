// The part of regraft.explain that is for people to read.
#include "regraft/report.h"

#include "costs.h"
#include "data.h"
#include "device.h"

namespace regraft::python {
namespace {

using namespace nb::literals;
using namespace explain;
using Predictions = Returns<"list[list[Prediction]]">;

struct Html {
  std::string markup;
};

nb::object to_list(const std::vector<Prediction>& predictions) {
  nb::list list;
  for (const Prediction& prediction : predictions) list.append(nb::cast(prediction, nb::rv_policy::copy));
  return list;
}

Predictions to_lists(const std::vector<std::vector<Prediction>>& examples) {
  nb::list lists;
  for (const std::vector<Prediction>& predictions : examples) lists.append(to_list(predictions));
  return Predictions(lists);
}

/// A text is a file of them.
std::vector<std::string> to_labels(nb::handle labels) {
  return labels.is_none() || is_collection(labels) ? to_strings(labels) : data::read_labels(to_path(labels));
}

data::Inputs to_inputs(const Graph& graph, nb::handle source) {
  if (!nb::isinstance<HeldInputs>(source)) return {to_feeds(graph, source)};
  const auto& inputs = nb::cast<const HeldInputs&>(source);
  if (inputs.graph != graph) fail("the inputs were read for another graph");
  return {inputs.feeds, inputs.pictures, inputs.column_names};
}

Report make_report(const Graph& graph, As<"Feeds | Inputs"> inputs, Strs methods, Key of, Key wrt,
                   As<"int | str"> target, As<"Path | Sequence[str]"> labels, int64_t top,
                   As<"float | Feeds | Inputs"> baseline, Key layer, Int channel_axis, int64_t steps, int64_t samples,
                   Float noise, Int window, ByteCount budget, PrecisionName precision, DeviceName device) {
  const auto tensor = [&](nb::handle key) { return key.is_none() ? Tensor() : to_tensor(graph, key); };
  ReportOptions options{
      .methods = to_strings(methods),
      .of = tensor(of),
      .wrt = tensor(wrt),
      .labels = to_labels(labels),
      .top = top,
      .layer = tensor(layer),
      .channel_axis = unless_none<int64_t>(channel_axis),
      .steps = steps,
      .samples = samples,
      .noise = unless_none<double>(noise),
      .window = unless_none<int64_t>(window),
      .run = {
          .memory_budget = to_bytes(budget), .precision = to_precision(precision), .device = to_device_name(device)}};
  if (nb::isinstance<nb::str>(target)) {
    options.target = from_python<std::string>(target);
  } else if (!target.is_none()) {
    options.target = from_python<int64_t>(target);
  }
  if (is_mapping(baseline) || nb::isinstance<HeldInputs>(baseline)) {
    options.baseline = to_inputs(graph, baseline).feeds;
  } else {
    options.baseline = from_python<double>(baseline);
  }
  return report(graph, to_inputs(graph, inputs), options);
}

/// By method, leaving out those that have none.
Returns<"dict[str, Array]"> by_method(const Report& report, std::vector<double> Attribution::*member) {
  nb::dict arrays;
  for (const Attribution& each : report.attributions) {
    if (!(each.*member).empty()) arrays[to_python(each.method)] = to_python(Array(each.*member));
  }
  return Returns<"dict[str, Array]">(arrays);
}

Returns<"dict[str, Array]"> attributions_of(const Report& report) {
  nb::dict arrays;
  for (const Attribution& each : report.attributions) arrays[to_python(each.method)] = to_python(each.values);
  return Returns<"dict[str, Array]">(arrays);
}

}  // namespace

void bind_report(nb::module_& module) {
  nb::class_<Prediction>(module, "Prediction", "A class, and what a model gives for it.")
      .def_ro("index", &Prediction::index)
      .def_prop_ro("label", [](const Prediction& self) { return self.label; })
      .def_ro("value", &Prediction::value, "What the model gives.")
      .def_prop_ro(
          "probability",
          [](const Prediction& self) {
            return Returns<"None | float">(self.probability ? to_python(*self.probability) : nb::none());
          },
          "The model's own if it ends in a softmax or a sigmoid, and otherwise the softmax of its output.")
      .def("__repr__", [](const Prediction& self) { return to_string(self); });
  nb::class_<Report>(module, "Report", "What `regraft explain` prints and draws.")
      .def_prop_ro(
          "predictions", [](const Report& self) { return to_lists(self.predictions); },
          "The best classes of each example.")
      .def_prop_ro(
          "targets", [](const Report& self) { return Returns<"list[Prediction]">(to_list(self.targets)); },
          "The class that is explained, for each example.")
      .def_prop_ro(
          "features", [](const Report& self) { return Returns<"list[str]">(to_python(self.features)); },
          "The names of a table's columns.")
      .def_prop_ro("attributions", attributions_of, "By method.")
      .def_prop_ro(
          "changes", [](const Report& self) { return by_method(self, &Attribution::changes); },
          "By method, the change of each score from the baseline.")
      .def_prop_ro(
          "deltas", [](const Report& self) { return by_method(self, &Attribution::deltas); },
          "By method, the sum of the attributions less that change.")
      .def("draw", draw, "An RGB picture with a column for each method: maps over the photo, or bars.")
      .def("__repr__", [](const Report& self) { return to_string(self); });
  const auto markup = [](const Html& self) { return self.markup; };
  nb::class_<Html>(module, "Html", "HTML that shows in a notebook. `str` gives its source.")
      .def("_repr_html_", markup)
      .def("__repr__", markup);

  const auto top = [](Tensor output, const Array& value, int64_t count, As<"Path | Sequence[str]"> labels) {
    return to_lists(top_classes(output, value, count, to_labels(labels)));
  };
  const auto mark = [](As<"Sequence[str]"> tokens, const Array& attributions) {
    return Html{highlight(to_strings(tokens), attributions)};
  };
  module
      .def("top_classes", top, "output"_a, "value"_a, "count"_a = 5, optional("labels"),
           "For each example in `value`, which a run gave for `output`, the classes that score highest.")
      .def("report", make_report, "graph"_a, "inputs"_a, optional("methods"), nb::kw_only(), optional("of"),
           optional("wrt"), optional("target"), optional("labels"), "top"_a = 5, "baseline"_a = 0, optional("layer"),
           optional("channel_axis"), "steps"_a = 50, "samples"_a = 25, optional("noise"), optional("window"),
           optional("memory_budget"), "precision"_a = "float32", "device"_a = "cpu",
           "Runs the model and explains it, as `regraft explain` does.")
      .def("highlight", mark, "tokens"_a, "attributions"_a,
           "The tokens in a line, red as far as each counts for the score and blue as far as it counts against it.");
}

}  // namespace regraft::python
