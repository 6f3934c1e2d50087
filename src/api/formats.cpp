// The tables of formats.
#include "api/formats.h"

#include <fnmatch.h>

#include <algorithm>

#include "formats/keras/metadata.h"
#include "formats/keras/read.h"
#include "formats/keras/weights_file.h"
#include "formats/keras/write.h"
#include "formats/onnx/read.h"
#include "formats/onnx/write.h"
#include "formats/stablehlo/write.h"
#include "formats/tf/read.h"
#include "formats/tf/weights_file.h"
#include "formats/tf/write.h"
#include "formats/tflite/read.h"
#include "formats/tflite/write.h"

namespace regraft {
namespace {

/// A SavedModel may have an init op to run, and descriptions of its layers in Keras's terms.
void read_tensorflow(const ModelSource& source, const LoadOptions& options, const Graph& model) {
  const auto run = [&](const ir::Nodes& nodes) {
    std::vector<Fetch> targets;
    for (ir::Node* node : nodes) targets.emplace_back(Node(node));
    model.compile(targets, {})({});
  };
  const auto fetch = [&](const Tensors& tensors) { return model.compile({tensors.begin(), tensors.end()}, {})({}); };
  tf::read(source, options, {run, fetch, keras::read_metadata}, *model.operator->());
}

}  // namespace

std::span<const Format> model_formats() {
  static const Format kFormats[] = {
      {.name = "keras",
       .noun = "a Keras model",
       .extensions = {".keras"},
       .sniff = keras::sniff,
       .read = keras::read,
       .write = keras::write,
       .needs_outputs = true},
      {.name = "tflite",
       .noun = "a TFLite model",
       .extensions = {".tflite"},
       .sniff = tflite::sniff,
       .read = tflite::read,
       .write = tflite::write,
       .encode = tflite::encode,
       .takes_signature = true,
       .needs_outputs = true},
      {.name = "onnx",
       .noun = "an ONNX model",
       .extensions = {".onnx"},
       .sniff = onnx::sniff,
       .read = onnx::read,
       .write = onnx::write,
       .encode = onnx::encode,
       .takes_opset = true,
       .needs_outputs = true},
      // TensorFlow's three kinds of file have one reader.
      {.name = "graphdef",
       .extensions = {".pb", ".pbtxt"},
       .sniff = tf::sniff,
       .read = read_tensorflow,
       .write = tf::write_graph_def,
       .encode = tf::encode_graph_def,
       .takes_checkpoint = true,
       .takes_signature = true},
      {.name = "metagraph", .extensions = {".meta"}, .write = tf::write_meta_graph},
      {.name = "savedmodel",
       .extensions = {""},
       .check = tf::check_replaceable,
       .write = tf::write_saved_model,
       .needs_outputs = true},
      {.name = "stablehlo",
       .extensions = {".mlir"},
       .write = stablehlo::write,
       .encode = stablehlo::encode,
       .needs_outputs = true},
      {.name = "tensorboard", .write = tf::write_event_file},
  };
  return kFormats;
}

std::span<const WeightsFormat> weights_formats() {
  static const WeightsFormat kFormats[] = {
      {{".h5", ".hdf5"},
       [](const std::string& path) { return keras::sniff({path}); },
       keras::read_weights_file,
       keras::write_weights_file},
      {{"", ".ckpt*"}, tf::sniff_checkpoint, tf::read_checkpoint, tf::write_checkpoint},
  };
  return kFormats;
}

bool has_extension(const std::string& path, const Extensions& extensions) {
  const std::string own = is_folder(path) ? "" : extension_of(path);
  return std::ranges::any_of(extensions, [&](const char* pattern) { return fnmatch(pattern, own.c_str(), 0) == 0; });
}

std::string locate_model(const std::string& path) { return tf::locate(path); }

std::string whole_model(const std::string& path, const std::optional<std::string>& format) {
  return format.value_or("savedmodel") == "savedmodel" ? tf::folder_of_saved_model(path) : path;
}

}  // namespace regraft
