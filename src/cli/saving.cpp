#include "cli/saving.h"

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "api/save.h"
#include "base/files.h"
#include "cli/terminal.h"
#include "regraft/diff.h"
#include "regraft/message.h"

namespace regraft::cli {
namespace {

namespace fs = std::filesystem;

/// A path in the scratch folder at which a model takes the format that it would at `destination`.
std::string stand_in_for(const fs::path& destination, const ScratchFolder& scratch) {
  const bool is_saved_model = is_folder(destination) || !destination.has_filename();
  return fs::path(scratch.path()) / (is_saved_model ? "model" : destination.filename());
}

/// Unless the scratch folder is itself at fault, users should read the path that they gave.
Error retold(const Error& error, const std::string& trial, const std::string& path) {
  std::string message = error.what();
  const size_t mention = message.find(trial);
  if (mention != std::string::npos && error.kind() != Error::Kind::file) message.replace(mention, trial.size(), path);
  return {error.kind(), message};
}

/// A model can be several files, so it is tried out in a folder of its own. Saving always gives the same bytes.
Graph trial_copy(const Graph& graph, const ModelArguments& source, const std::string& path,
                 const SaveOptions& options) {
  const ScratchFolder scratch(fs::temp_directory_path(), "in " + fs::temp_directory_path().string());
  const std::string trial = stand_in_for(model_path(path, options.format), scratch);
  try {
    graph.save(trial, options);
    return load_counterpart(trial, source);
  } catch (const Error& error) {
    throw retold(error, trial, path);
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

std::string describe_check(const Diff& result, bool inputs_given) {
  const Comparison* worst = nullptr;
  for (const Comparison& output : result.outputs) {
    if (output.is_random) {
      print_note(text("{} is random, so only its shape was checked", quote(output.name)));
      continue;
    }
    if (std::ranges::any_of(output.value.to_doubles(), [](double x) { return std::isnan(x); })) {
      print_note(text("{} holds NaN on these inputs, in the source too; others would check more", quote(output.name)));
    }
    if (!worst || output.error > worst->error) worst = &output;
  }
  if (!worst) return "its values were not checked";
  return text("largest error {:.3g}, in {}, on {} inputs", worst->error, quote(worst->name),
              inputs_given ? "the given" : "generated");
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

std::string check(const Graph& graph, const ModelArguments& source, const std::string& path, const SaveOptions& options,
                  const DiffOptions& how) {
  const Graph copy = trial_copy(graph, source, path, options);
  Diff result;
  std::optional<std::string> fault;
  try {
    result = diff(graph, copy, how);
    fault = find_fault(graph, copy, result, how);
  } catch (const Error& error) {
    fail(error.kind(), "{} was not written, as it cannot be checked: {} (--no-verify skips the check)", path,
         error.what());
  }
  if (fault) fail("{} was not written: {} (--no-verify writes it all the same)", path, *fault);
  describe_state(graph, copy);
  return describe_check(result, result.feeds.size() == how.feeds.size());
}

}  // namespace

std::string save_checked(const Graph& graph, const ModelArguments& source, const std::string& path,
                         const SaveArguments& arguments, const Feeds& feeds, SaveOptions options) {
  options.format = arguments.format;
  options.opset = arguments.opset;
  const DiffOptions how = {feeds, arguments.tolerances.rtol, arguments.tolerances.atol, /*outputs_only=*/true,
                           /*resizes_feeds=*/true};
  // A log is not a model that could be read back.
  const bool checks = !arguments.no_verify && arguments.format != "tensorboard";
  const std::string outcome = checks ? check(graph, source, path, options, how) : "not checked";
  graph.save(path, options);
  return text("wrote {}: {}", path, outcome);
}

void rehearse_saving(const Graph& graph, const std::string& path) {
  // A trial somewhere else cannot show this.
  check_destination(path);
  const fs::path parent = is_folder(path) ? fs::path(path) : fs::path(path).parent_path();
  const std::string place = parent.empty() ? "." : parent;
  const ScratchFolder scratch(place, "in " + place);
  const std::string trial = stand_in_for(model_path(path, {}), scratch);
  try {
    graph.save(trial);
  } catch (const Error& error) {
    throw retold(error, trial, path);
  }
}

}  // namespace regraft::cli
