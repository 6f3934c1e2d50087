#include "formats/tf/read.h"

#include <filesystem>
#include <tuple>

#include "formats/tf/dialect.h"
#include "formats/tf/import.h"
#include "formats/tf/init_op.h"
#include "formats/tf/interface.h"
#include "formats/tf/model_file.h"
#include "formats/tf/tables.h"
#include "formats/tf/traces.h"
#include "formats/tf/trainable.h"
#include "formats/tf/variables.h"

namespace regraft::tf {
namespace {

namespace fs = std::filesystem;

/// The subfolder with the highest number for a name that holds a model, or "".
std::string newest_version(const std::string& folder) {
  std::tuple<size_t, std::string, std::string> newest;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    std::string digits = entry.path().filename();
    if (digits.find_first_not_of("0123456789") != std::string::npos) continue;
    digits.erase(0, digits.find_first_not_of('0'));
    if (is_folder(entry.path()) && sniff({entry.path()})) {
      newest = std::max(newest, {digits.size(), digits, entry.path()});
    }
  }
  return std::get<2>(newest);
}

}  // namespace

std::string locate(const std::string& path) {
  if (is_folder(path)) {
    if (sniff({path})) return path;
    if (std::string version = newest_version(path); !version.empty()) return version;
  }
  const std::string prefix = checkpoint_prefix(path);
  const bool is_another_file = prefix == path && is_file(path);
  return !is_another_file && is_file(prefix + ".meta") ? prefix + ".meta" : path;
}

std::string folder_of_saved_model(const std::string& path) {
  const fs::path file(path);
  const fs::path folder = file.has_parent_path() ? file.parent_path() : ".";
  const bool is_named_so = file.filename() == "saved_model.pb" || file.filename() == "saved_model.pbtxt";
  return is_named_so && is_file(path) && is_folder(folder / "variables") ? folder.string() : path;
}

bool sniff(const ModelSource& source) { return looks_like_model(source); }

void read(const ModelSource& source, const LoadOptions& options, const Services& services, ir::Graph& graph) {
  const auto file = std::make_shared<ModelFile>(parse_model(source, options.tags));
  const auto dialect = std::make_shared<TfDialect>(source.path, file);
  import_graph(file->meta_graph, dialect, graph);
  restore_variables(*file, options.checkpoint, graph);
  initialize_tables(*file, graph, services.fetch);
  const Objects objects(*file, graph);
  restore_through_copies(*file, objects, graph);
  run_init_op(*file, graph, services.run);
  if (!call_saved_function(*file, objects, options.signature, dialect, graph))
    file->signature = declare_interface(*file->meta_graph, options.signature, graph);
  if (objects.count() > 0)
    file->training = std::make_shared<TrainingRecord>(read_training_record(*file, objects, graph, services.read_layer));
  name_variables(*file, objects, graph);
  find_frozen_weights(graph);
  file->interface = describe_interface(graph);
}

}  // namespace regraft::tf
