#include "formats/tf/write.h"

#include <fnmatch.h>
#include <google/protobuf/text_format.h>

#include <filesystem>

#include "formats/tf/events.h"
#include "formats/tf/write/encode.h"
#include "formats/tf/write/signatures.h"
#include "regraft/message.h"

namespace regraft::tf {
namespace {

namespace fs = std::filesystem;

Model frozen(const SaveRequest& request) {
  std::optional<Model> model = as_loaded(request.graph, FileKind::graph, request.options);
  return model ? std::move(*model) : frozen_graph(request.graph, request.options);
}

std::string to_text(const proto::GraphDef& graph) {
  google::protobuf::TextFormat::Printer printer;
  // TensorFlow cannot read a field by its number. Those that our schemas lack only describe the others.
  printer.SetHideUnknownFields(true);
  std::string content;
  printer.PrintToString(graph, &content);
  return content;
}

/// What else a SavedModel's folder holds, and whether the original's still describes this model.
std::vector<std::pair<const char*, bool>> descriptions(const Model& model) {
  return {{"keras_metadata.pb", model.has_original_objects}, {"fingerprint.pb", model.has_original_weights}};
}

void copy_companions(const Model& model, const fs::path& from, const fs::path& to) {
  auto companions = descriptions(model);
  companions.insert(companions.end(), {{"assets", true}, {"assets.extra", true}});
  for (const auto& [name, holds] : companions) {
    std::error_code error;
    if (holds && path_exists(from / name)) fs::copy(from / name, to / name, fs::copy_options::recursive, error);
    if (error) fail(Error::Kind::file, "cannot copy {}: {}", (from / name).string(), error.message());
  }
}

/// Removes the parts of the old SavedModel that would misdescribe the new one.
void remove_outdated(const Model& model, const fs::path& folder) {
  std::vector<fs::path> outdated{folder / "saved_model.pbtxt"};
  for (const auto& [name, holds] : descriptions(model)) {
    if (!holds || model.original_folder.empty() || !is_file(fs::path(model.original_folder) / name))
      outdated.push_back(folder / name);
  }
  std::error_code error;
  for (const fs::directory_entry& file : fs::directory_iterator(folder / "variables", error)) {
    const std::string name = file.path().filename();
    if (fnmatch("variables.data-*-of-*[0-9]", name.c_str(), 0) == 0 && !name.ends_with("-of-00001"))
      outdated.push_back(file);
  }
  for (const fs::path& file : outdated) fs::remove(file, error);
}

/// A caller who chooses the interface wants no other, unless the model is to take its source's place.
std::vector<Signature> signatures_to_keep(const ir::Graph& graph, const SaveOptions& options, const std::string& file) {
  const ModelFile* source = source_file(graph);
  const bool chooses = options.inputs || options.outputs;
  if (!source || options.scope || (chooses && !is_same_file(source->path, file))) return {};
  return other_signatures(graph);
}

}  // namespace

void check_replaceable(const std::string& folder) {
  finish_interrupted(folder);
  std::error_code ignored;
  if (!path_exists(folder) || (is_folder(folder) && fs::is_empty(folder, ignored))) return;
  if (is_file(folder + "/saved_model.pb") || is_file(folder + "/saved_model.pbtxt")) return;
  fail(Error::Kind::file, "cannot save {}: it exists and is not a SavedModel, so it is not replaced", folder);
}

void encode_graph_def(const SaveRequest& request, const ByteSink& sink) {
  sink(serialize(frozen(request).meta_graph.graph_def()));
}

void write_graph_def(const SaveRequest& request, const std::string& path) {
  const Model model = frozen(request);
  const proto::GraphDef& graph_def = model.meta_graph.graph_def();
  replace_file(path, extension_of(path) == ".pbtxt" ? to_text(graph_def) : serialize(graph_def));
}

void write_meta_graph(const SaveRequest& request, const std::string& path) {
  const auto& [graph, options, step] = request;
  std::optional<Model> model = as_loaded(graph, FileKind::meta_graph, options);
  const std::string prefix = path.ends_with(".meta") ? path.substr(0, path.rfind('.')) : path;
  const std::vector<Signature> others = signatures_to_keep(graph, options, prefix + ".meta");
  if (!model) model = graph_with_saver(graph, options, Unbound::left_open, others);
  check_nothing_lost(graph, *model, prefix + ".meta");
  replace_together(prefix + ".meta", [&](const fs::path& folder) {
    const std::string staged = folder / fs::path(prefix).filename();
    replace_file(staged + ".meta", serialize(model->meta_graph));
    if (!model->checkpoint.empty()) model->checkpoint.write(staged);
  });
}

void write_saved_model(const SaveRequest& request, const std::string& folder) {
  const auto& [graph, options, step] = request;
  std::optional<Model> model = as_loaded(graph, FileKind::saved_model, options);
  const std::string binary = folder + "/saved_model.pb";
  const std::string old_file = is_file(binary) ? binary : binary + "txt";
  const std::vector<Signature> others = signatures_to_keep(graph, options, old_file);
  if (!model) model = servable(graph, options, others);
  check_nothing_lost(graph, *model, old_file);

  proto::SavedModel saved;
  saved.set_saved_model_schema_version(1);
  *saved.add_meta_graphs() = std::move(model->meta_graph);
  for (proto::MetaGraphDef& other : model->other_graphs) *saved.add_meta_graphs() = std::move(other);
  const std::string& original = model->original_folder;
  replace_in_folder(folder, "saved_model.pb", [&](const fs::path& staged) {
    replace_file(staged / "saved_model.pb", serialize(saved));
    make_folder(staged / "variables");
    if (!model->checkpoint.empty()) model->checkpoint.write(staged / "variables" / "variables");
    if (!original.empty() && !is_same_file(original, folder)) copy_companions(*model, original, staged);
  });
  remove_outdated(*model, folder);
}

void write_event_file(const SaveRequest& request, const std::string& folder) {
  const auto& [graph, options, step] = request;
  const Model model = graph_for_viewing(graph, options);
  proto::Event version;
  version.set_file_version("brain.Event:2");
  proto::Event event;
  event.set_graph_def(serialize(model.meta_graph.graph_def()));
  make_folder(folder);
  // TensorBoard reads a folder's files in the order of their names, which go on with the time. This one comes first.
  replace_file(fs::path(folder) / "events.out.tfevents.0000000000.graph",
               event_record(serialize(version)) + event_record(serialize(event)));
}

}  // namespace regraft::tf
