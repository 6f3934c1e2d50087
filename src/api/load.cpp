#include <algorithm>
#include <filesystem>

#include "api/diagnose.h"
#include "api/formats.h"
#include "api/training.h"
#include "ir/graph.h"
#include "regraft/graph.h"
#include "regraft/named.h"

namespace regraft {
namespace {

void set_input_shapes(Graph& model, const std::string& path, const LoadOptions& options) {
  ir::Graph& graph = *model.operator->();
  for (const auto& [name, dtype] : options.input_dtypes) {
    if (!options.input_shapes.contains(name))
      fail("{}: input_dtypes names {}, which input_shapes does not", path, quote(name));
  }
  if (options.input_shapes.empty()) return;
  std::vector<std::string> inner;
  for (const auto& [name, shape] : options.input_shapes) {
    if (!model.contains(name)) {
      fail(Error::Kind::not_found, "{}: input_shapes names {}, which is no tensor of the model; its inputs are {}",
           path, quote(name), quote_names(graph.inputs));
    }
    if (std::ranges::any_of(shape, [](const Dim& size) { return size.is_static() && size.size() < 0; })) {
      fail("{}: input_shapes gives {} the shape {}, which has a negative size; a dynamic one is a name, or None", path,
           quote(name), shape);
    }
    const Tensor input = model[name];
    if (input->producer().role != ir::Role::input) {
      inner.push_back(name);
      continue;
    }
    input->declared.shape = shape;
    if (options.input_dtypes.contains(name)) input->declared.dtype = options.input_dtypes.at(name);
  }
  // What the file says of other shapes was said of its own inputs.
  for (const ir::Node* node : graph.nodes()) {
    if (node->role != ir::Role::computed) continue;
    for (const Tensor output : node->outputs()) {
      if (PartialShape& shape = output->declared.shape) shape = Dims(shape->size(), Dim::unknown());
    }
  }
  graph.invalidate_facts();
  for (const std::string& name : inner) {
    const auto dtype = options.input_dtypes.find(name);
    try {
      model.make_input(model[name],
                       {options.input_shapes.at(name),
                        dtype == options.input_dtypes.end() ? std::nullopt : std::optional(dtype->second), name});
    } catch (const Error& error) {
      throw error.within(text("{}: cannot make an input of {}", path, quote(name)));
    }
  }
}

/// A save that was killed among its renames has left no main file.
void finish_interrupted_save(const std::string& path) {
  if (!is_file(path))
    finish_interrupted(is_folder(path) ? path : (std::filesystem::path(".") / path).parent_path().string());
}

const Format& sniff_format(const ModelSource& source) {
  for (const Format& format : model_formats()) {
    if (format.sniff && format.sniff(source)) return format;
  }
  refuse_unrecognized(source);
}

Graph read_model(const ModelSource& source, const LoadOptions& options) {
  refuse_unreadable(source);
  const Format& format = sniff_format(source);
  if ((!format.takes_checkpoint && (options.checkpoint || options.tags)) ||
      (!format.takes_signature && options.signature)) {
    fail("{} is {}; a checkpoint{} and tags are only for TensorFlow models", source.path, format.noun,
         format.takes_signature ? "" : ", a signature");
  }
  Graph model;
  try {
    format.read(source, options, model);
  } catch (const Error& error) {
    throw with_missing_downloads(error.within(source.path), source);
  }
  set_input_shapes(model, source.path, options);
  model->invalidate_facts();
  return model;
}

}  // namespace

Graph load(const std::string& path, const LoadOptions& options) {
  finish_interrupted_save(path);
  return read_model({locate_model(path)}, options);
}

Graph load(std::span<const std::byte> bytes, const LoadOptions& options) {
  return read_model({"<bytes>", std::string_view(reinterpret_cast<const char*>(bytes.data()), bytes.size())}, options);
}

std::optional<NamedArrays> read_framework_weights(const Graph& graph, const std::string& path) {
  finish_interrupted_save(path);
  for (const WeightsFormat& format : weights_formats()) {
    try {
      if (format.sniff(path)) return format.read(path, variables_of(*graph.operator->()));
    } catch (const Error& error) {
      throw error.within(path);
    }
  }
  return std::nullopt;
}

}  // namespace regraft
