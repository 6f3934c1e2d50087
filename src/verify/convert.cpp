#include "regraft/convert.h"

#include <algorithm>
#include <filesystem>

#include "base/files.h"
#include "regraft/device.h"
#include "regraft/text.h"

namespace regraft {
namespace {

namespace fs = std::filesystem;

/// A model can be several files, so it is tried out in a folder of its own. Saving always gives the same bytes.
void save_trial(const Graph& graph, const std::string& path, SaveOptions options, const std::string& place,
                const std::function<void(const std::string& trial)>& use) {
  options.format = destination_of(path, options.format).format;
  const ScratchFolder scratch(place, "in " + place);
  const std::string trial = fs::path(scratch.path()) / ("model" + fs::path(path).extension().string());
  try {
    graph.save(trial, options);
    use(trial);
  } catch (const Error& error) {
    // Unless the scratch folder is itself at fault, users should read the path that they gave.
    std::string message = error.what();
    const size_t mention = message.find(trial);
    if (mention != std::string::npos && error.kind() != Error::Kind::file) message.replace(mention, trial.size(), path);
    throw Error(error.kind(), message);
  }
}

Graph load_copy(const std::string& path, const std::optional<std::string>& signature) {
  try {
    return load(path, {.signature = signature});
  } catch (const Error&) {
    if (!signature) throw;
    return load(path);
  }
}

/// What is wrong with the copy, if anything.
std::optional<std::string> find_fault(const Graph& graph, const Graph& copy, const Diff& result, DiffOptions options) {
  if (!result.unmatched.empty()) return text("it lacks the outputs {}", quote_all(result.unmatched));
  for (const Comparison& output : result.outputs) {
    if (output.value.dtype() == output.other_value.dtype()) continue;
    return text("its output {} is {}, not {}", quote(output.name), output.other_value.dtype(), output.value.dtype());
  }
  if (!result.first()) return std::nullopt;
  options.feeds = result.feeds;
  options.outputs_only = false;
  const Diff inside = diff(graph, copy, options);
  std::string shapes;
  for (const auto& [input, array] : result.feeds) shapes += text("{}{}", shapes.empty() ? "" : ", ", array.shape());
  return text("it differs from its source, first at {}, on {}", inside.first() ? *inside.first() : *result.first(),
              result.call > 1 ? "its second call" : "inputs of " + shapes);
}

void describe_state(const Graph& graph, const Graph& copy) {
  std::vector<std::string> names;
  for (const auto& [name, input] : copy.inputs()) {
    if (copy.contains("next/" + name) && !graph.contains("next/" + name)) names.push_back(name);
  }
  if (names.empty()) return;
  print_note(
      text("the model's state is now the inputs {}: feed each its output next/NAME of the call before, and at "
           "first what `regraft run --fetch NAME` gives for the source",
           quote_all(names)));
}

void describe_open_ranks(const Graph& copy) {
  std::vector<std::string> names;
  for (const auto& [name, input] : copy.inputs()) {
    if (!input.has_rank() && !is_sequence(input)) names.push_back(name);
  }
  if (names.empty()) return;
  print_note(
      text("the file leaves the rank of {} open, which onnxruntime takes and onnx.checker does not; "
           "input_shapes (--shape) fixes it",
           quote_all(names)));
}

Diff check_copy(const Graph& graph, const std::string& path, const SaveOptions& saving, const ConvertOptions& options) {
  const DiffOptions how = {.feeds = options.feeds,
                           .rtol = options.rtol,
                           .atol = options.atol,
                           .outputs_only = true,
                           .resizes_feeds = true,
                           .device = options.device};
  Graph copy;
  save_trial(graph, path, saving, fs::temp_directory_path(),
             [&](const std::string& trial) { copy = load_copy(trial, options.load.signature); });
  Diff result;
  std::optional<std::string> fault;
  try {
    result = diff(graph, copy, how);
    fault = find_fault(graph, copy, result, how);
  } catch (const Error& error) {
    fail(error.kind(), "{} was not written, as it cannot be checked: {} (verify=False or --no-verify skips the check)",
         path, error.what());
  }
  if (fault) fail("{} was not written: {} (verify=False or --no-verify writes it all the same)", path, *fault);
  describe_state(graph, copy);
  if (destination_of(path, saving.format).format == "onnx") describe_open_ranks(copy);
  return result;
}

/// Gives a graph other outputs for as long as it lives.
class TemporaryOutputs {
 public:
  TemporaryOutputs(Graph graph, const NamedTensors& outputs) : graph_(std::move(graph)), old_(graph_.outputs()) {
    try {
      set(outputs);
    } catch (const Error&) {
      set(old_);
      throw;
    }
  }
  TemporaryOutputs(const TemporaryOutputs&) = delete;
  TemporaryOutputs& operator=(const TemporaryOutputs&) = delete;
  ~TemporaryOutputs() { set(old_); }

 private:
  void set(const NamedTensors& outputs) {
    for (const auto& [name, output] : graph_.outputs()) graph_.remove_output(name);
    for (const auto& [name, output] : outputs) graph_.set_output(name, output);
  }

  Graph graph_;
  NamedTensors old_;
};

}  // namespace

std::optional<Diff> convert(const Graph& source, const std::string& target, const ConvertOptions& options) {
  find_device(options.device);
  const SaveOptions saving{.format = options.format, .outputs = options.outputs, .opset = options.opset};
  std::optional<TemporaryOutputs> chosen;
  if (options.outputs) chosen.emplace(source, *options.outputs);
  std::optional<Diff> result;
  // These are not models that could be read back.
  const std::string format = destination_of(target, options.format).format;
  if (options.verify && format != "tensorboard" && format != "stablehlo")
    result = check_copy(source, target, saving, options);
  source.save(target, saving);
  return result;
}

std::optional<Diff> convert(const std::string& source, const std::string& target, const ConvertOptions& options) {
  return convert(load(source, options.load), target, options);
}

void check_save(const Graph& graph, const std::string& path) {
  // A trial somewhere else would not show that this folder cannot be written.
  const fs::path parent = is_folder(path) ? fs::path(path) : fs::path(path).parent_path();
  save_trial(graph, path, {}, parent.empty() ? "." : parent, [](const std::string&) {});
}

}  // namespace regraft
