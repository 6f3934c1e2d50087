// Linear layers, and adapters for them.
#include "regraft/lora.h"

#include "bindings.h"
#include "regraft/linear.h"

namespace regraft::python {
namespace {

using namespace nb::literals;

/// With the graph that keeps its tensors valid.
struct HeldLinear : Linear {
  Graph graph;
};

Returns<"list[Linear]"> linear_layers(Held<Graph>& graph) {
  nb::list layers;
  for (const Linear& layer : graph.linear_layers()) layers.append(HeldLinear{layer, graph});
  return Returns<"list[Linear]">(layers);
}

using Layers = As<"str | Linear | Iterable[str | Linear]">;

std::vector<std::string> names_of_layers(const Layers& layers) {
  std::vector<std::string> names;
  if (layers.is_none()) return names;
  for (const nb::object& layer : one_or_many(layers))
    names.push_back(nb::isinstance<HeldLinear>(layer) ? nb::cast<HeldLinear&>(layer).name
                                                      : from_python<std::string>(layer));
  return names;
}

lora::Adapters add_adapters(const Graph& graph, int64_t rank, Float alpha, double dropout, Layers targets, bool dora,
                            Layers modules_to_save, uint64_t seed) {
  const lora::Options options{rank, unless_none<double>(alpha),      dropout, names_of_layers(targets), dora,
                              seed, names_of_layers(modules_to_save)};
  if (!targets.is_none() && options.targets.empty())
    fail("there are no targets; pass None for every linear layer but the head");
  return lora::add(graph, options);
}

}  // namespace

void bind_linear_layers(nb::module_& module) {
  auto type = public_class<HeldLinear>(module, "Linear", "A layer that computes `input @ weight + bias`.");
  type.def_prop_ro(
          "name", [](const HeldLinear& layer) { return layer.name; },
          "The author's name for its module, if the file has that, or else its node's.")
      .def_prop_ro(
          "weight", [](const HeldLinear& layer) { return layer.weight; },
          "As stored, so perhaps transposed, tied or quantised.")
      .def_ro("in_features", &HeldLinear::in_features)
      .def_ro("out_features", &HeldLinear::out_features)
      .def_ro("is_head", &HeldLinear::is_head, "Whether the model ends in it.")
      .def("__repr__", [](const HeldLinear& layer) {
        return text("<regraft.Linear {}: {} -> {}>", quote(layer.name), layer.in_features, layer.out_features);
      });
  for (const auto& entry : {std::pair("input", &Linear::input), {"output", &Linear::output}, {"bias", &Linear::bias}}) {
    type.def_prop_ro(entry.first, [member = entry.second](const HeldLinear& layer) {
      return Returns<"None | Tensor">(to_python(layer.*member));
    });
  }
  nb::borrow<nb::class_<Held<Graph>>>(module.attr("Graph"))
      .def("linear_layers", linear_layers, "Every product with a weight, however its format spells or quantises it.");
}

void bind_lora(nb::module_& module) {
  nb::class_<lora::Adapters>(module, "Adapters", "Adapters that are in a graph.")
      .def_prop_ro("weights", &lora::Adapters::weights, "What to train.")
      .def(
          "save",
          [](const lora::Adapters& adapters, Path folder, const std::string& root) {
            adapters.save(to_path(folder), root);
          },
          "folder"_a, nb::kw_only(), "root"_a = "",
          "Writes a folder that PEFT reads. `root` is the model's name inside a wrapper that it was exported in.")
      .def("merge", &lora::Adapters::merge, nb::kw_only(), "quantize"_a = false,
           "Adds the adapters to the weights, and removes them. Quantised layers become floats, unless `quantize`.");
  module
      .def("add", add_adapters, "graph"_a, "rank"_a = 8, optional("alpha"), "dropout"_a = 0.0, optional("targets"),
           nb::kw_only(), "dora"_a = false, optional("modules_to_save"), "seed"_a = 0,
           "Adds fresh adapters. `targets` are names of layers, their last parts, or patterns; by default all but "
           "heads. The `modules_to_save` are trained and saved whole.")
      .def(
          "load", [](const Graph& graph, Path folder) { return lora::load(graph, to_path(folder)); }, "graph"_a,
          "folder"_a, "Adds the adapters in a folder of PEFT's.");
}

}  // namespace regraft::python
