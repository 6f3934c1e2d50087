#pragma once

#include <optional>
#include <string>
#include <vector>

#include "regraft/diff.h"

#pragma GCC visibility push(default)

// Saving a model only if the file computes what the model does.
namespace regraft {

struct ConvertOptions {
  /// For a source that is a path. The file is read back under the same signature, if it has that.
  LoadOptions load = {};
  /// As in SaveOptions.
  std::optional<std::string> format = {};
  std::optional<int> opset = {};
  std::optional<NamedTensors> outputs = {};

  bool verify = true;
  /// The inputs that are left out get generated values.
  Feeds feeds = {};
  /// As in DiffOptions.
  std::optional<double> rtol = {};
  std::optional<double> atol = {};
  std::string device = "cpu";
};

/// Saves a trial copy, reads it back, and compares its outputs with the source's: also at other sizes, and over two
/// calls if there is state. If they differ, or cannot be compared, that is an Error and `target` stays as it was.
/// Returns the comparison, unless none was asked for or the target is a log or StableHLO.
std::optional<Diff> convert(const Graph& source, const std::string& target, const ConvertOptions& options = {});
std::optional<Diff> convert(const std::string& source, const std::string& target, const ConvertOptions& options = {});

/// A copy of the model in which these inputs and outputs have axis 1 last, as TFLite's and TensorFlow's images do.
Graph with_channels_last(const Graph& model, const std::vector<std::string>& names);

/// Throws what `graph.save(path)` would, and leaves nothing behind. It is for asking before hours of training.
void check_save(const Graph& graph, const std::string& path);

/// What a model is used by, under the names by which a copy of it must have them.
struct ModelParts {
  NamedTensors inputs;
  NamedTensors outputs;
  NamedTensors variables;
};

struct IntactFile {
  /// Of the file or the folder that `load` takes.
  std::string name;
  /// Outputs that the file has only so that it keeps variables as they are.
  std::vector<std::string> added_outputs;
};

/// Saves into a folder that exists, in the first format that gives back the parts and all that training needs. The
/// graph's own is tried first. If none does, the Error has the reason for each.
IntactFile save_intact(const Graph& graph, const std::string& folder, const ModelParts& parts);

}  // namespace regraft

#pragma GCC visibility pop
