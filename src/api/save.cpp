#include "api/save.h"

#include <algorithm>
#include <cctype>
#include <filesystem>

#include "api/training.h"
#include "base/files.h"
#include "formats/onnx/write.h"
#include "formats/tf/write.h"
#include "ir/graph.h"
#include "regraft/graph.h"
#include "regraft/message.h"

namespace regraft {
namespace {

struct Format {
  std::string name;
  /// Those that imply it. A folder has none.
  std::vector<std::string> extensions;
  void (*write)(ir::Graph&, const std::string& path, const SaveOptions&);
};

const Format& choose_format(const std::string& path, const std::optional<std::string>& name) {
  static const Format formats[] = {
      {"onnx", {".onnx"}, onnx::write},
      {"graphdef", {".pb", ".pbtxt"}, tf::write_graph_def},
      {"metagraph", {".meta"}, tf::write_meta_graph},
      {"savedmodel", {""}, tf::write_saved_model},
      {"tensorboard", {}, tf::write_event_file},
  };
  std::string extension = is_folder(path) ? "" : std::filesystem::path(path).extension().string();
  for (char& letter : extension) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  std::vector<std::string> names;
  for (const Format& format : formats) {
    if (name ? *name == format.name : std::ranges::count(format.extensions, extension) > 0) return format;
    names.push_back(format.name);
  }
  if (name) fail("there is no format {}; there are {}", quote(*name), quote_all(names));
  fail("cannot tell a format from the extension of {}; name one of {}", path, quote_all(names));
}

}  // namespace

void check_destination(const std::string& path) {
  if (is_folder(path)) tf::check_replaceable(path);
}

std::string model_path(const std::string& path, const std::optional<std::string>& format) {
  const std::filesystem::path file(path);
  const std::filesystem::path folder = file.has_parent_path() ? file.parent_path() : ".";
  const bool is_part = file.stem() == "saved_model" && is_file(path) && is_folder(folder / "variables") &&
                       (file.extension() == ".pb" || file.extension() == ".pbtxt");
  return is_part && format.value_or("savedmodel") == "savedmodel" ? folder.string() : path;
}

void Graph::save(const std::string& destination, const SaveOptions& options) const {
  if (destination.empty()) fail("cannot save to an empty path");
  const std::string path = model_path(destination, options.format);
  const Format& format = choose_format(path, options.format);
  if (options.opset && format.name != "onnx") fail("an opset is for ONNX, but {} is to be a {}", path, format.name);
  const bool has_outputs = options.outputs ? !options.outputs->empty() : options.scope || !graph_->outputs.empty();
  if (!has_outputs && (format.name == "onnx" || format.name == "savedmodel")) {
    fail("cannot save {}: the graph declares no outputs; declare some, or pass them as `outputs`", path);
  }
  const std::optional<Node> step = options.scope ? std::nullopt : training_step();
  if (!step) return format.write(*graph_, path, options);

  // The nodes of the step are no part of the model, and only ONNX has another place for them.
  SaveOptions model = options;
  if (!model.outputs) model.outputs = outputs();
  if (format.name != "onnx") return format.write(*graph_, path, model);
  NamedTensors reported;
  for (const Tensor tensor : step->inputs()) reported.emplace_back(tensor.name(), tensor);
  const Graph algorithm = stateless_step(*graph_, *step->operator->(), reported, true);
  onnx::write_with_step(*graph_, algorithm.operator->(), path, model);
}

}  // namespace regraft
