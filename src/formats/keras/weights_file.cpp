#include "formats/keras/weights_file.h"

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>

#include "array/arrangement.h"
#include "formats/keras/adapters.h"
#include "formats/keras/read.h"
#include "formats/keras/weights.h"
#include "ir/queries.h"

namespace regraft::keras {
namespace {

/// The group of a .h5 file for the weights that belong to no layer.
constexpr const char* kLooseWeights = "top_level_model_weights";

std::string as_path(const std::string& name) { return name.substr(std::min(name.find_first_not_of('/'), name.size())); }

/// The variables, by their places in each layout.
struct Places {
  explicit Places(const NamedTensors& variables) {
    bool is_one_model = true;
    for (const auto& variable : variables) {
      const ir::Node& leaf = variable.second->producer();
      const auto* path = find_attribute<std::string>(leaf, kPathAttribute);
      if (which_factor(leaf)) {
        factors.push_back(&variable);
      } else {
        is_one_model &= by_path.emplace(path ? *path : as_path(variable.first), &variable).second;
      }
      if (const auto* copy = find_attribute<std::string>(leaf, kCopyAttribute)) by_path.emplace(*copy, &variable);
      const Shape positions = attribute_or(leaf, kPositionsAttribute, Shape());
      if (positions.empty()) loose.push_back(&variable);
      for (size_t i = 0; i < positions.size(); i += 2) {
        by_position[{positions[i], positions[i + 1]}] = &variable;
        layers[positions[i]] = find_attribute<std::vector<std::string>>(leaf, kLayersAttribute)->at(i / 2);
      }
    }
    if (is_one_model) return;
    *this = Places({});
    for (const auto& variable : variables) by_path.emplace(as_path(variable.first), loose.emplace_back(&variable));
  }

  using Variable = const NamedTensors::value_type*;
  std::map<std::string, Variable> by_path;
  std::map<std::pair<int64_t, int64_t>, Variable> by_position;
  std::map<int64_t, std::string> layers;
  /// Those without a position.
  std::vector<Variable> loose;
  /// Of adapters. They have no path, as they are merged into a weight that has.
  std::vector<Variable> factors;
};

NamedArrays read_by_path(const Hdf5File& file, const Places& places) {
  auto by_path = places.by_path;
  for (const auto& [path, variable] : places.by_path) by_path.emplace(plain_path(path), variable);
  NamedArrays arrays;
  for (const std::string& path : file.datasets()) {
    const auto found = by_path.find(by_path.contains(path) ? path : plain_path(path));
    const bool is_known = found != by_path.end();
    if (!is_known && (path.starts_with("metrics/") || path.find("generator/") != path.npos)) continue;
    if (is_known && attribute_or(found->second->second->producer(), kCopyAttribute, std::string()) == path) continue;
    arrays.emplace_back(is_known ? found->second->first : path, file.read(path));
  }
  for (const Places::Variable factor : places.factors) {
    const Array value = factor->second->producer().cell->read();
    const bool stays = which_factor(factor->second->producer()) == 'a';
    arrays.emplace_back(factor->first, stays ? value : Array::zeros(value.dtype(), value.shape()));
  }
  return arrays;
}

NamedArrays read_in_order(const Hdf5File& file, const std::string& root, const Places& places) {
  std::map<std::string, std::string> names;
  for (const Places::Variable variable : places.loose) names.emplace(as_path(variable->first), variable->first);
  std::vector<std::string> layers = file.strings(root, "layer_names");
  layers.emplace_back(kLooseWeights);
  NamedArrays arrays;
  std::set<std::string> seen;
  for (int64_t count = 0; const std::string& layer : layers) {
    const std::string group = as_path(root + "/" + layer);
    int64_t position = 0;
    for (const std::string& weight : file.strings(group, "weight_names")) {
      const auto found = places.by_position.find({layer == kLooseWeights ? -1 : count, position++});
      const bool is_known = found != places.by_position.end();
      const std::string own =
          weight.substr(0, weight.ends_with(":0") && !names.contains(weight) ? weight.size() - 2 : weight.npos);
      const std::string name = is_known ? found->second->first : names.contains(own) ? names[own] : own;
      // Each model that shares a layer lists its weights.
      if (!is_known || seen.insert(name).second) arrays.emplace_back(name, file.read(group + "/" + weight));
    }
    count += position > 0 ? 1 : 0;
  }
  return arrays;
}

/// Whether the file is a whole model, or the weights of one that was saved as a folder.
bool belongs_to_model(const std::filesystem::path& path) try {
  if (!is_file(path)) return false;
  if (path.filename() == "model.weights.h5" && sniff({std::filesystem::absolute(path).parent_path()})) return true;
  return sniff({path}) && !open_weights({path}).strings("", "model_config").empty();
} catch (const Error& error) {
  throw error.within(text("cannot tell whether {} holds a model, so it is not replaced", path.string()));
}

}  // namespace

NamedArrays read_weights_file(const std::string& path, const NamedTensors& variables) {
  const Hdf5File file = open_weights({path});
  for (const char* root : {"", "model_weights"}) {
    if (!file.strings(root, "layer_names").empty() || !file.strings(kLooseWeights, "weight_names").empty())
      return read_in_order(file, root, Places(variables));
  }
  return read_by_path(file, Places(variables));
}

void write_weights_file(const std::string& path, const NamedTensors& variables) {
  if (belongs_to_model(path)) {
    fail(Error::Kind::file,
         "cannot write {}: it holds a Keras model, or part of one; choose another path, or remove it first", path);
  }
  const Places places(variables);
  const auto is_tensorflows = [](Places::Variable variable) {
    const ir::Node& leaf = variable->second->producer();
    return leaf.dialect && leaf.dialect->name() == "tf";
  };
  if (places.layers.empty() && std::ranges::any_of(places.loose, is_tensorflows)) {
    unsupported(
        "cannot write {}: Keras could not read it, as a TensorFlow file does not say where Keras keeps each weight; "
        "write a .ckpt, or load the model from its .keras or .h5 file",
        path);
  }
  Hdf5Content content;
  const auto add = [&](const std::string& dataset, Places::Variable variable) {
    const ir::Node& leaf = variable->second->producer();
    const bool merges = path.ends_with(".weights.h5") && !places.factors.empty();
    content.datasets.emplace_back(dataset,
                                  Arrangement::of(leaf.attrs).undo(merges ? merged_value(leaf) : leaf.cell->read()));
  };
  const auto add_to_list = [&](const std::string& group, Places::Variable variable) {
    add(group + "/" + content.lists[{group, "weight_names"}].emplace_back(as_path(variable->first)), variable);
  };
  if (path.ends_with(".weights.h5")) {
    for (const auto& [dataset, variable] : places.by_path) add(dataset, variable);
    // Keras 2 insists on a group for the weights of the model itself.
    content.empty_groups = {"vars"};
  } else {
    for (const auto& [position, layer] : places.layers) content.lists[{"", "layer_names"}].push_back(layer);
    for (const auto& [position, variable] : places.by_position) add_to_list(places.layers.at(position.first), variable);
    for (const Places::Variable variable : places.loose) add_to_list(kLooseWeights, variable);
    // Without one, Keras takes the file for one of Keras 1, and transposes some kernels.
    content.lists[{"", "keras_version"}] = {"2"};
  }
  replace_file(path, encode_hdf5(std::move(content)));
}

}  // namespace regraft::keras
