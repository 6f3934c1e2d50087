#include "tf/write.h"

#include <google/protobuf/text_format.h>
#include <strings.h>

#include <filesystem>

#include "array/fail.h"
#include "array/files.h"
#include "tf/bytes.h"
#include "tf/events.h"
#include "tf/write/encode.h"
#include "tf/write/models.h"

namespace regraft::tf {
namespace {

namespace fs = std::filesystem;

template <class Build>
Model build_for(const std::string& path, Build build) {
  try {
    return build();
  } catch (const Error& error) {
    throw error.within(text("cannot save {}", path));
  }
}

std::string to_text(const proto::GraphDef& graph) {
  google::protobuf::TextFormat::Printer printer;
  // TensorFlow cannot read a field by its number. Those that our schemas lack only describe the others.
  printer.SetHideUnknownFields(true);
  std::string content;
  printer.PrintToString(graph, &content);
  return content;
}

void make_folder(const fs::path& folder) {
  std::error_code error;
  if (fs::create_directories(folder, error); error)
    fail(Error::Kind::file, "cannot write {}: {}", folder.string(), error.message());
}

void copy_assets(const fs::path& from, const fs::path& to) {
  for (const char* name : {"assets", "assets.extra"}) {
    std::error_code error;
    if (is_folder(from / name)) fs::copy(from / name, to / name, fs::copy_options::recursive, error);
    if (error) fail(Error::Kind::file, "cannot copy {}: {}", (from / name).string(), error.message());
  }
}

}  // namespace

void check_replaceable(const std::string& folder) {
  if (std::error_code ignored; !path_exists(folder) || (is_folder(folder) && fs::is_empty(folder, ignored))) return;
  if (is_file(folder + "/saved_model.pb") || is_file(folder + "/saved_model.pbtxt")) return;
  fail(Error::Kind::file, "cannot save {}: it exists and is not a SavedModel, so it is not replaced", folder);
}

void write_graph_def(ir::Graph& graph, const std::string& path, const SaveOptions& options) {
  std::optional<Model> model = as_loaded(graph, FileKind::graph, options);
  if (!model) model = build_for(path, [&] { return frozen_graph(graph, options); });
  const proto::GraphDef& graph_def = model->meta_graph.graph_def();
  const bool is_text = strcasecmp(fs::path(path).extension().c_str(), ".pbtxt") == 0;
  replace_file(path, is_text ? to_text(graph_def) : serialize(graph_def));
}

void write_meta_graph(ir::Graph& graph, const std::string& path, const SaveOptions& options) {
  std::optional<Model> model = as_loaded(graph, FileKind::meta_graph, options);
  if (!model) model = build_for(path, [&] { return graph_with_saver(graph, options, Unbound::left_open); });
  const std::string prefix = path.ends_with(".meta") ? path.substr(0, path.rfind('.')) : path;
  replace_together(prefix + ".meta", [&](const fs::path& folder) {
    const std::string draft = folder / fs::path(prefix).filename();
    replace_file(draft + ".meta", serialize(model->meta_graph));
    if (!model->checkpoint.empty()) model->checkpoint.write(draft);
  });
}

void write_saved_model(ir::Graph& graph, const std::string& folder, const SaveOptions& options) {
  check_replaceable(folder);
  std::optional<Model> model = as_loaded(graph, FileKind::saved_model, options);
  if (!model) model = build_for(folder, [&] { return servable(graph, options); });
  proto::SavedModel saved;
  saved.set_saved_model_schema_version(1);
  *saved.add_meta_graphs() = std::move(model->meta_graph);
  replace_folder(folder, [&](const fs::path& draft) {
    replace_file(draft / "saved_model.pb", serialize(saved));
    make_folder(draft / "variables");
    if (!model->checkpoint.empty()) model->checkpoint.write(draft / "variables" / "variables");
    if (model->original_folder) copy_assets(*model->original_folder, draft);
  });
}

void write_event_file(ir::Graph& graph, const std::string& folder, const SaveOptions& options) {
  const Model model = build_for(folder, [&] { return graph_for_viewing(graph, options); });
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
