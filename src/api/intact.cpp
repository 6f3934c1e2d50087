// Finding a format that loses nothing of a model.
#include <algorithm>
#include <filesystem>
#include <set>

#include "base/files.h"
#include "ir/graph.h"
#include "nn/regularization.h"
#include "regraft/convert.h"
#include "regraft/message.h"
#include "regraft/named.h"

namespace regraft {
namespace {

struct Candidate {
  std::string dialect;
  std::string file;
};

/// In order of preference.
std::vector<Candidate> candidates_for(const std::set<std::string>& dialects) {
  std::vector<Candidate> all{{"tf", "saved_model"}, {"onnx", "model.onnx"}, {"keras", "model.keras"}};
  // A TFLite file does not note what it lacks.
  if (dialects == std::set<std::string>{"tflite"}) all.push_back({"tflite", "model.tflite"});
  std::stable_partition(all.begin(), all.end(), [&](const Candidate& each) { return dialects.contains(each.dialect); });
  return all;
}

struct SavedInterface {
  SaveOptions options;
  std::vector<std::string> added_outputs = {};
};

/// In order of preference.
std::vector<SavedInterface> interfaces_for(const Graph& graph, const ModelParts& parts, const Candidate& candidate) {
  const auto is_found_by_name = [&](const auto& part) {
    return graph.contains(part.first) && graph[part.first] == part.second;
  };
  const bool is_whole = std::ranges::is_permutation(parts.inputs, graph.inputs()) &&
                        std::ranges::is_permutation(parts.outputs, graph.outputs());
  std::vector<SavedInterface> all;
  if (!is_whole) all.push_back({{.inputs = parts.inputs, .outputs = parts.outputs}});
  // Keras cannot cut a model, but keeps the names by which to find a part again.
  if (is_whole ||
      (std::ranges::all_of(parts.inputs, is_found_by_name) && std::ranges::all_of(parts.outputs, is_found_by_name)))
    all.emplace_back();
  // A conversion does not rearrange a variable that is an output too. ONNX would give the variable that output's name,
  // while a signature's key would hide it.
  NamedTensors outputs = parts.outputs;
  std::vector<std::string> added;
  for (const auto& [name, variable] : parts.variables) {
    const std::string key = (candidate.dialect == "onnx" ? "" : "pinned_") + name;
    if (std::ranges::count(parts.outputs, key, &NamedTensors::value_type::first) == 0)
      outputs.emplace_back(added.emplace_back(key), variable);
  }
  all.push_back({{.inputs = parts.inputs, .outputs = outputs}, added});
  return all;
}

void check_parts(const Graph& copy, const ModelParts& parts) {
  Tensors fed;
  std::vector<Fetch> fetched;
  for (const auto& [name, variable] : parts.variables) {
    if (!alike(fed.emplace_back(copy[name])->type(), variable->type())) unsupported("its variables have other shapes");
  }
  for (const auto& [name, input] : parts.inputs) fed.push_back(copy[name]);
  for (const auto& [name, output] : parts.outputs) fetched.emplace_back(copy[name]);
  copy.compile(fetched, fed);
}

/// A file notes on its weights what it lacks, so without any only a SavedModel is sure to have all derivatives.
void check_conversion(const Graph& copy, const Candidate& candidate) {
  const auto has_lost = [](const ir::Node* node) { return node->attrs.contains(ops::kLostTermsAttribute); };
  if (std::ranges::any_of(copy->nodes(), has_lost) || (copy.weights().empty() && candidate.dialect != "tf"))
    unsupported("it lacks dropout, a regulariser or a custom gradient");
}

}  // namespace

IntactFile save_intact(const Graph& graph, const std::string& folder, const ModelParts& parts) {
  namespace fs = std::filesystem;
  std::set<std::string> dialects;
  for (const Node node : graph.nodes()) dialects.insert(node.dialect());
  std::string faults;
  for (const Candidate& candidate : candidates_for(dialects)) {
    std::string fault;
    for (const auto& [options, added_outputs] : interfaces_for(graph, parts, candidate)) {
      const ScratchFolder scratch(folder, "in " + folder);
      const std::string trial = fs::path(scratch.path()) / candidate.file;
      try {
        graph.save(trial, options);
        Graph copy = load(trial);
        for (const std::string& name : added_outputs) copy.remove_output(name);
        check_parts(copy, parts);
        if (dialects != std::set{candidate.dialect}) check_conversion(copy, candidate);
      } catch (const Error& error) {
        fault = error.what();
        continue;
      }
      // A large ONNX model is two files.
      for (const fs::path& made : std::vector<fs::path>(fs::directory_iterator(scratch.path()), {}))
        fs::rename(made, folder / made.filename());
      return {candidate.file, added_outputs};
    }
    faults += text("{}as {}, {}", faults.empty() ? "" : "; ", candidate.file, fault);
  }
  unsupported("no file holds all of this model: {}", faults);
}

}  // namespace regraft
