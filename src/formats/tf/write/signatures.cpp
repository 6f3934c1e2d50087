#include "formats/tf/write/signatures.h"

#include <algorithm>

#include "base/files.h"
#include "formats/tf/interface.h"
#include "formats/tf/model_file.h"
#include "formats/tf/write/node_list.h"
#include "regraft/message.h"

namespace regraft::tf {
namespace {

using TensorInfos = google::protobuf::Map<std::string, proto::TensorInfo>;

/// A tensor that the loaded signature has too follows the graph's interface, which an edit may have moved.
Tensor follow(const std::string& name, const ir::Graph& graph, const TensorInfos& loaded, const ir::NamedTensors& now) {
  for (const auto& [key, tensor] : now) {
    if (const auto then = loaded.find(key); then != loaded.end() && then->second.name() == name) return tensor;
  }
  return name.empty() ? Tensor() : graph.find_tensor(with_index(name));
}

std::optional<ir::NamedTensors> resolve(const TensorInfos& infos, const ir::Graph& graph, const TensorInfos& loaded,
                                        const ir::NamedTensors& now) {
  ir::NamedTensors tensors;
  for (const std::string& key : sorted_keys(infos)) {
    if (!tensors.emplace_back(key, follow(infos.at(key).name(), graph, loaded, now)).second) return std::nullopt;
  }
  return tensors;
}

}  // namespace

const ModelFile* source_file(const ir::Graph& graph) {
  for (const ir::Node* node : graph.nodes()) {
    const proto::NodeDef* definition = node_def_of(*node);
    if (definition && definition->name() == node->name() && !model_of(*node).meta_graph->signature_def().empty())
      return &model_of(*node);
  }
  return nullptr;
}

std::vector<std::string> own_keys(const ir::Graph& graph, const std::vector<Signature>& others) {
  const ModelFile* file = source_file(graph);
  std::vector<std::string> keys;
  if (std::ranges::count(others, "serving_default", &Signature::key) == 0) keys.emplace_back("serving_default");
  if (file && !file->signature.empty() && file->signature != "serving_default") keys.push_back(file->signature);
  return keys;
}

std::vector<Signature> other_signatures(const ir::Graph& graph) {
  const ModelFile* file = source_file(graph);
  if (!file) return {};
  const auto& definitions = file->meta_graph->signature_def();
  const proto::SignatureDef& loaded =
      file->signature.empty() ? proto::SignatureDef::default_instance() : definitions.at(file->signature);
  std::vector<Signature> signatures;
  for (const std::string& key : signature_keys(*file->meta_graph)) {
    const proto::SignatureDef& original = definitions.at(key);
    const auto inputs = resolve(original.inputs(), graph, loaded.inputs(), graph.inputs);
    const auto outputs = resolve(original.outputs(), graph, loaded.outputs(), graph.outputs);
    if (key != file->signature && inputs && outputs) signatures.push_back({key, *inputs, *outputs, &original});
  }
  return signatures;
}

void check_nothing_lost(const ir::Graph& graph, const Model& model, const std::string& file) {
  const ModelFile* source = source_file(graph);
  if (!source || !is_same_file(source->path, file)) return;
  std::vector<std::string> lost = signature_keys(*source->meta_graph);
  std::erase_if(lost, [&](const std::string& key) { return model.meta_graph.signature_def().contains(key); });
  if (lost.empty() && model.other_graphs.size() == source->other_graphs.size()) return;
  fail(Error::Kind::file, "cannot save over {}: the edited model would lose {}; save it under another name", file,
       lost.empty() ? "the graphs that have other tags" : "the signatures " + quote_all(lost));
}

}  // namespace regraft::tf
