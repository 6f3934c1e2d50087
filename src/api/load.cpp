#include <algorithm>

#include "api/diagnose.h"
#include "api/named.h"
#include "formats/keras/metadata.h"
#include "formats/keras/read.h"
#include "formats/onnx/read.h"
#include "formats/tf/read.h"
#include "ir/graph.h"
#include "regraft/graph.h"
#include "regraft/message.h"

namespace regraft {
namespace {

void set_input_shapes(ir::Graph& graph, const std::string& path, const std::map<std::string, Dims>& shapes) {
  if (shapes.empty()) return;
  for (const auto& [name, shape] : shapes) {
    const Tensor input = graph.find_tensor(name);
    if (!input || input->producer().role != ir::Role::input) {
      fail(Error::Kind::not_found, "{}: input_shapes names {}, but the inputs are {}", path, quote(name),
           quote_names(graph.inputs));
    }
    if (std::ranges::any_of(shape, [](const Dim& size) { return size.is_static() && size.size() < 0; })) {
      fail("{}: input_shapes gives {} the shape {}, which has a negative size; a dynamic one is a name, or None", path,
           quote(name), shape);
    }
    input->declared.shape = shape;
  }
  // What the file says of other shapes was said of its own inputs.
  for (const ir::Node* node : graph.nodes()) {
    if (node->role != ir::Role::computed) continue;
    for (const Tensor output : node->outputs()) {
      if (PartialShape& shape = output->declared.shape) shape = Dims(shape->size(), Dim::unknown());
    }
  }
}

void refuse_tensorflow_options(const std::string& path, const LoadOptions& options, std::string_view format) {
  if (options.checkpoint || options.signature || options.tags)
    fail("{} is {} model; a checkpoint, a signature and tags are only for TensorFlow models", path, format);
}

void read(const std::string& path, const LoadOptions& options, const Graph& model) {
  ir::Graph& graph = *model.operator->();
  if (keras::recognizes(path)) {
    refuse_tensorflow_options(path, options, "a Keras");
    keras::read(path, graph);
  } else if (onnx::recognizes(path)) {
    refuse_tensorflow_options(path, options, "an ONNX");
    onnx::read(path, graph);
  } else if (tf::recognizes(path)) {
    const auto run = [&](const ir::Nodes& nodes) {
      std::vector<Fetch> targets;
      for (ir::Node* node : nodes) targets.emplace_back(Node(node));
      model.compile(targets, {})({});
    };
    tf::read(path, options, {run, keras::read_metadata}, graph);
  } else {
    refuse_unrecognized(path);
  }
}

}  // namespace

Graph load(const std::string& path, const LoadOptions& options) {
  const std::string located = tf::locate(path);
  if (!keras::recognizes(located)) refuse_known_non_models(located);
  Graph model;
  ir::Graph& graph = *model.operator->();
  try {
    read(located, options, model);
  } catch (const Error& error) {
    throw with_missing_downloads(error, located);
  }
  set_input_shapes(graph, located, options.input_shapes);
  graph.invalidate_facts();
  return model;
}

}  // namespace regraft
