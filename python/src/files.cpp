#include "files.h"

#include <algorithm>

#include "gil.h"
#include "regraft/convert.h"
#include "regraft/message.h"

namespace regraft::python {
namespace {

using namespace nb::literals;
using Interface = As<"Mapping[str, Key]">;

/// The content of a model that is given in memory.
nb::bytes content_of(nb::handle source) {
  nb::object content = nb::borrow(source);
  if (nb::hasattr(source, "SerializeToString")) {
    content = source.attr("SerializeToString")();
  } else if (nb::isinstance(source, nb::module_::import_("io").attr("TextIOBase"))) {
    fail("the file is open as text; open it with 'rb'");
  } else if (nb::hasattr(source, "read")) {
    content = source.attr("read")();
  }
  if (!PyBytes_Check(content.ptr()) && !PyByteArray_Check(content.ptr()) && !PyMemoryView_Check(content.ptr()))
    reject(source, "a path, bytes, a binary file or a protobuf message");
  return nb::bytes(content);
}

Graph load_source(As<"Path | bytes | Any"> source, Path checkpoint, Str signature, Strs tags,
                  As<"Mapping[str, Shape]"> input_shapes, As<"Mapping[str, DTypeLike]"> input_dtypes) {
  LoadOptions options{.signature = unless_none<std::string>(signature)};
  if (!checkpoint.is_none()) options.checkpoint = to_path(checkpoint);
  if (!tags.is_none()) {
    options.tags.emplace();
    for (const nb::object& tag : one_or_many(tags)) options.tags->push_back(from_python<std::string>(tag));
  }
  for (const auto& [name, sizes] : items_of(input_shapes, "input_shapes")) {
    const PartialShape shape = from_python<PartialShape>(sizes);
    if (!shape) fail("input_shapes has no shape for {}", quote(from_python<std::string>(name)));
    options.input_shapes[from_python<std::string>(name)] = *shape;
  }
  for (const auto& [name, dtype] : items_of(input_dtypes, "input_dtypes"))
    options.input_dtypes[from_python<std::string>(name)] = from_python<DType>(dtype);
  const auto load_from = [&](const auto& place) {
    const WithoutGil released;
    return load(place, options);
  };
  if (nb::isinstance<nb::str>(source) || nb::hasattr(source, "__fspath__")) return load_from(to_path(source));
  const nb::bytes content = content_of(source);
  return load_from(std::as_bytes(std::span(content.c_str(), content.size())));
}

SaveOptions to_save_options(const Graph& graph, nb::handle format, Interface inputs, Interface outputs, Int opset,
                            Str scope) {
  SaveOptions options{.format = unless_none<std::string>(format), .scope = unless_none<std::string>(scope)};
  if (!inputs.is_none()) options.inputs = to_named_tensors(graph, inputs, "inputs");
  if (!outputs.is_none()) options.outputs = to_named_tensors(graph, outputs, "outputs");
  if (!opset.is_none())
    options.opset = static_cast<int>(std::clamp<int64_t>(from_python<int64_t>(opset), INT32_MIN, INT32_MAX));
  return options;
}

void save(Held<Graph>& graph, Path path, Str format, Interface inputs, Interface outputs, Int opset, Str scope) {
  graph.save(to_path(path), to_save_options(graph, format, inputs, outputs, opset, scope));
}

nb::bytes encode(Held<Graph>& graph, const std::string& format, Interface inputs, Interface outputs, Int opset,
                 Str scope) {
  const std::vector<std::byte> bytes =
      graph.to_bytes(format, to_save_options(graph, nb::none(), inputs, outputs, opset, scope));
  return nb::bytes(bytes.data(), bytes.size());
}

Returns<"tuple[str, list[str]]"> save_parts(const Graph& graph, Path folder, Interface inputs, Interface outputs,
                                            Interface variables) {
  const IntactFile file =
      save_intact(graph, to_path(folder),
                  {to_named_tensors(graph, inputs, "inputs"), to_named_tensors(graph, outputs, "outputs"),
                   to_named_tensors(graph, variables, "variables")});
  return nb::make_tuple(file.name, to_python(file.added_outputs));
}

}  // namespace

void bind_files(nb::module_& module, nb::class_<Held<Graph>>& type) {
  module.def(
      "load", load_source, "source"_a.none(), nb::kw_only(), optional("checkpoint"), optional("signature"),
      optional("tags"), optional("input_shapes"), optional("input_dtypes"),
      "Reads a model from a path, bytes, a binary file or a protobuf message, and tells its format from its content.");
  module.def("_save_intact", save_parts, "graph"_a, "folder"_a, "inputs"_a, "outputs"_a, "variables"_a);
  type.def("save", save, "path"_a, optional("format"), optional("inputs"), optional("outputs"), optional("opset"),
           optional("scope"),
           "Writes the graph as 'onnx', 'graphdef', 'keras', 'metagraph', 'savedmodel', 'stablehlo', 'tensorboard' or "
           "'tflite'; "
           "by default the path tells.")
      .def("to_bytes", encode, "format"_a, optional("inputs"), optional("outputs"), optional("opset"),
           optional("scope"), "What `save` would write as 'onnx', 'graphdef', 'stablehlo' or 'tflite'.");
}

}  // namespace regraft::python
