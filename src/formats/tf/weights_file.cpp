#include "formats/tf/weights_file.h"

#include <algorithm>
#include <filesystem>

#include "formats/tf/checkpoint/table.h"
#include "formats/tf/checkpoint/writer.h"
#include "formats/tf/model_file.h"
#include "formats/tf/values.h"
#include "formats/tf/wire.h"
#include "regraft/message.h"

namespace regraft::tf {
namespace {

constexpr const char* kObjectGraphKey = "_CHECKPOINTABLE_OBJECT_GRAPH";

std::string prefix_at(const std::string& path) {
  const std::string inner = path + "/variables/variables";
  return is_file(inner + ".index") ? inner : checkpoint_prefix(path);
}

/// Null unless its file has the variable in a checkpoint.
const Place* place_of(Tensor variable) {
  const proto::NodeDef* definition = node_def_of(variable->producer());
  if (!definition) return nullptr;
  const auto& places = model_of(variable->producer()).places;
  const auto found = places.find(definition->name());
  return found == places.end() ? nullptr : &found->second;
}

/// The file whose keys the variables have. Null if there is none, or if those of several would clash.
const ModelFile* keyed_by(const NamedTensors& variables) {
  const ModelFile* file = nullptr;
  std::set<const Place*> seen;
  for (const auto& [name, variable] : variables) {
    const Place* place = place_of(variable);
    if (!place) continue;
    if (!seen.insert(place).second || (file && file != &model_of(variable->producer()))) return nullptr;
    file = &model_of(variable->producer());
  }
  return file;
}

/// The keys of a checkpoint of objects, by the names that their variables had.
std::multimap<std::string, std::string> keys_by_name(const Checkpoint& checkpoint) {
  std::set<std::string> others = checkpoint.keys();
  std::multimap<std::string, std::string> keys;
  others.erase(kObjectGraphKey);
  for (const RawEntry& entry : checkpoint.entries_except(others)) {
    // Its length and a checksum come first.
    CodedInputStream in = stream_over(entry.bytes);
    uint64_t length = 0;
    proto::TrackableObjectGraph objects;
    if (!in.ReadVarint64(&length) || !in.Skip(4) || !parse_quietly(objects, entry.bytes.substr(in.CurrentPosition())))
      fail(Error::Kind::file, "its graph of objects is damaged");
    for (const auto& object : objects.nodes()) {
      for (const auto& value : object.attributes()) keys.emplace(value.full_name(), value.checkpoint_key());
    }
  }
  return keys;
}

bool is_training_state(const std::string& key, const std::set<std::string>& keys) {
  for (const char* step : {"/optimizer/", "/.OPTIMIZER_SLOT/", "/keras_api/", "/save_counter/", "/global_step/",
                           "/beta1_power/", "/beta2_power/"}) {
    if (("/" + key + "/").find(step) != std::string::npos) return true;
  }
  // TensorFlow 1 names a slot after its variable.
  return key.find('/') != key.npos && keys.contains(key.substr(0, key.rfind('/')));
}

}  // namespace

bool sniff_checkpoint(const std::string& path) {
  const std::string prefix = prefix_at(path);
  return is_file(prefix + ".index") || (is_file(prefix) ? is_table(prefix) : open_checkpoint(prefix) != nullptr);
}

NamedArrays read_checkpoint(const std::string& path, const NamedTensors& variables) {
  const std::unique_ptr<Checkpoint> checkpoint = open_checkpoint(prefix_at(path));
  std::set<std::string> keys = checkpoint->keys();
  std::erase_if(keys, [&](const std::string& key) { return !is_storable(checkpoint->dtype(key)); });
  const std::multimap<std::string, std::string> named = keys_by_name(*checkpoint);
  const bool has_keys = keyed_by(variables) != nullptr;

  // The model may have been saved as a member of another object. The root that explains the most keys is taken.
  std::map<std::string, int> roots{{"", 0}};
  std::set<std::string> wanted;
  for (const auto& [name, variable] : variables) {
    if (has_keys && place_of(variable)) wanted.insert(place_of(variable)->key);
  }
  for (const std::string& key : keys) {
    const size_t start = key.find('/') + 1;
    if (wanted.contains(key)) ++roots[""];
    if (start > 0 && !named.empty() && wanted.contains(key.substr(start))) ++roots[key.substr(0, start)];
  }
  const auto best = std::ranges::max_element(roots, {}, [](const auto& root) { return root.second; });
  const bool is_clear = std::ranges::count(roots, best->second, [](const auto& root) { return root.second; }) == 1;
  const std::string root = is_clear ? best->first : "";

  NamedArrays arrays;
  std::set<std::string> unread = keys;
  for (const auto& [name, variable] : variables) {
    const Place* place = has_keys ? place_of(variable) : nullptr;
    if (place && !keys.contains(root + place->key)) place = nullptr;
    const std::string key = place ? root + place->key : named.count(name) == 1 ? named.find(name)->second : name;
    if (!keys.contains(key)) continue;
    const Array whole = checkpoint->read(key);
    const bool is_part = place && whole.shape() == place->shape && place->block.size != place->shape;
    arrays.emplace_back(name, is_part ? cut_out(whole, place->block) : whole);
    unread.erase(key);
  }
  for (const std::string& key : unread) {
    if (!is_training_state(key, keys)) arrays.emplace_back(key, checkpoint->read(key));
  }
  return arrays;
}

void write_checkpoint(const std::string& prefix, const NamedTensors& variables) {
  const ModelFile* file = keyed_by(variables);
  CheckpointWriter checkpoint;
  // Among them is the graph of objects, which TensorFlow 2 restores by.
  for (size_t i = 0; file && i < file->other_entries.size(); ++i) checkpoint.add(file->other_entries[i]);
  std::vector<std::pair<Place, Array>> parts;
  for (const auto& [name, variable] : variables) {
    const Array value = variable->producer().cell->read();
    const Place* place = file ? place_of(variable) : nullptr;
    parts.emplace_back(place ? *place : Place{name, value.shape(), {Shape(value.shape().size()), value.shape()}},
                       value);
  }
  if (!checkpoint.add(parts)) fail("the graph lacks a part of a partitioned variable, or two variables have one key");
  replace_together(prefix + ".index", [&](const std::filesystem::path& folder) {
    checkpoint.write(folder / std::filesystem::path(prefix).filename());
  });
}

}  // namespace regraft::tf
