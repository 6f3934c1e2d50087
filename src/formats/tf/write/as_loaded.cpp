#include <algorithm>
#include <filesystem>

#include "formats/tf/interface.h"
#include "formats/tf/model_file.h"
#include "formats/tf/nodes.h"
#include "formats/tf/write/encode.h"
#include "formats/tf/write/kept.h"
#include "formats/tf/write/models.h"
#include "ir/calls.h"

namespace regraft::tf {
namespace {

bool is_unedited(const ir::Node& node, const proto::NodeDef& definition) {
  std::vector<std::string> inputs;
  for (const Tensor input : node.inputs()) inputs.push_back(is_tf(input->producer()) ? input->name() : "");
  for (const ir::Node* before : node.control_inputs()) inputs.push_back("^" + before->name());
  const auto is_same = [](const std::string& now, const std::string& then) {
    return now == then || now == then + ":0";
  };
  return node.name() == definition.name() && std::ranges::equal(inputs, definition.input(), is_same) &&
         has_original_attributes(node, definition) && !ir::has_edited_body(node);
}

/// The file whose nodes the graph has, all of them and as they were. Nodes that have only been added are not saved.
const ModelFile* unedited_file(const ir::Graph& graph) {
  const ModelFile* file = nullptr;
  int count = 0;
  for (const ir::Node* node : graph.nodes()) {
    const proto::NodeDef* definition = node_def_of(*node);
    if (!definition) continue;
    if ((file && file != &model_of(*node)) || !is_unedited(*node, *definition)) return nullptr;
    file = &model_of(*node);
    ++count;
  }
  const bool is_whole = file && count == file->meta_graph->graph_def().node_size();
  return is_whole && describe_interface(graph) == file->interface ? file : nullptr;
}

bool can_stand_for(const ModelFile& file, FileKind kind) {
  if (kind == FileKind::graph) return file.kind == kind && file.places.empty();
  // The ops of the first savers cannot read the checkpoints that we write.
  const auto is_old_saver = [](const proto::NodeDef& node) {
    return node.op() == "Restore" || node.op() == "RestoreSlice";
  };
  return file.kind == kind && file.is_complete && !file.init_op_overwrites &&
         std::ranges::none_of(file.meta_graph->graph_def().node(), is_old_saver);
}

}  // namespace

std::optional<Model> as_loaded(const ir::Graph& graph, FileKind kind, const SaveOptions& options) {
  const ModelFile* file = options.inputs || options.outputs || options.scope ? nullptr : unedited_file(graph);
  if (!file || !can_stand_for(*file, kind)) return std::nullopt;
  Model model{*file->meta_graph, {}, std::filesystem::path(file->path).parent_path(), true, true, file->other_graphs};
  std::vector<std::pair<Place, Array>> parts;
  for (const auto& [name, place] : file->places) parts.emplace_back(place, graph.find_node(name)->cell->read());
  if (!model.checkpoint.add(parts)) return std::nullopt;
  for (const RawEntry& entry : file->other_entries) model.checkpoint.add(entry);
  for (proto::NodeDef& definition : *model.meta_graph.mutable_graph_def()->mutable_node()) {
    const ir::Node& node = *graph.find_node(definition.name());
    if (node.cell && node.cell->version() > 0) model.has_original_weights = false;
    if (node.cell && is_op(node, "Const")) refill_constant(definition, node.cell->read());
  }
  auto& nodes = *model.meta_graph.mutable_graph_def()->mutable_node();
  nodes.DeleteSubrange(nodes.size() - file->added_nodes, file->added_nodes);
  return model;
}

}  // namespace regraft::tf
