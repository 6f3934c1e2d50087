#include "formats/keras/weights.h"

#include <algorithm>
#include <map>
#include <set>

#include "regraft/message.h"

namespace regraft::keras {
namespace {

[[noreturn]] void refuse_count(const Member& member, size_t found, size_t expected) {
  fail("layer {} ({}) has {} weights in the file, but Keras's own has {}; {}", quote(member.name), member.layer->op,
       found, expected,
       found == 0 ? "build the model before saving it"
                  : "if it is a custom or a quantised one, write a SavedModel with model.export()");
}

/// Releases differ in which attributes they keep private, and some wrote Windows's separator.
std::string plain_path(std::string path) {
  const auto replace_all = [&](std::string_view old, std::string_view replacement) {
    for (size_t at = 0; (at = path.find(old, at)) != path.npos; at += replacement.size())
      path.replace(at, old.size(), replacement);
  };
  replace_all("\\", "/");
  replace_all("_layer_checkpoint_dependencies", "layers");
  replace_all("/_", "/");
  return path;
}

class PathReader {
 public:
  PathReader(const Hdf5File& file, Version version) : file_(file), version_(version) {
    for (const std::string& path : file.datasets()) datasets_.emplace(plain_path(path), path);
  }

  /// A shared layer is stored where it is first met.
  void read_members(const Layer& parent, const std::string& prefix) {
    std::map<std::string, int> counts;
    for (const Member& member : parent.members) {
      Layer& layer = *member.layer;
      const bool is_new = seen_.insert(&layer).second;
      if (layer.kind == Layer::Kind::function || (!is_new && version_.major == 2)) continue;
      const std::string name = name_in_archive(layer.op, counts[layer.op]++);
      const std::string group = prefix + (parent.kind == Layer::Kind::wrapper ? "layer/" : text("layers/{}/", name));
      if (!is_new) continue;
      layer.kind == Layer::Kind::plain ? read_own(member, group) : read_members(layer, group);
    }
  }

 private:
  void read_own(const Member& member, const std::string& prefix) {
    size_t found = 0;
    for (auto entry = datasets_.lower_bound(prefix); entry != datasets_.end() && entry->first.starts_with(prefix);
         ++entry)
      found += entry->first.find("generator/", prefix.size()) == std::string::npos;
    std::vector<Weight>& weights = member.layer->weights;
    if (found == 0 && !weights.empty() && find_twin(member)) return;
    stored_.emplace(member.name, member.layer.get());
    if (found != weights.size()) refuse_count(member, found, weights.size());
    std::map<std::string, int> counts;
    for (Weight& weight : weights) {
      const std::string path = text("{}{}vars/{}", prefix, weight.group, counts[weight.group]++);
      const auto entry = datasets_.find(path);
      weight.value = file_.read(entry == datasets_.end() ? path : entry->second);
    }
  }

  /// Keras 3 does not always mark a layer that two models share, but stores it only once.
  bool find_twin(const Member& member) const {
    Layer& layer = *member.layer;
    for (auto [entry, end] = stored_.equal_range(member.name); entry != end; ++entry) {
      if (entry->second->op != layer.op || entry->second->attrs != layer.attrs) continue;
      if (layer.twin) fail("the shared layer {} could be any of several of that name; rename it", quote(member.name));
      layer.twin = entry->second;
    }
    return layer.twin != nullptr;
  }

  const Hdf5File& file_;
  Version version_;
  std::map<std::string, std::string> datasets_;
  std::multimap<std::string, const Layer*> stored_;
  std::set<const Layer*> seen_;
};

/// A layer's weights in the order of a .h5 file: those that are trained, and then the others.
class Listing {
 public:
  Listing(Layer& layer, Version version) : version_(version) {
    add(layer, version.major == 2 || layer.trainable);
    trained_.insert(trained_.end(), frozen_.begin(), frozen_.end());
  }

  const std::vector<Weight*>& weights() const { return trained_; }

 private:
  void add(Layer& layer, bool may_train) {
    if (!seen_.insert(&layer).second) return;
    for (Weight& weight : layer.weights)
      (may_train && layer.trainable && weight.trainable ? trained_ : frozen_).push_back(&weight);
    const auto first_trained = std::ssize(trained_);
    const auto first_frozen = std::ssize(frozen_);
    for (const Member& member : layer.members) add(*member.layer, may_train);
    if (layer.trainable || version_.major == 3) return;
    // In Keras 2, a frozen model still lists the weights of its trainable layers first.
    frozen_.insert(frozen_.begin() + first_frozen, trained_.begin() + first_trained, trained_.end());
    trained_.resize(first_trained);
  }

  Version version_;
  std::vector<Weight*> trained_;
  std::vector<Weight*> frozen_;
  std::set<const Layer*> seen_;
};

/// Keras 3 writes a layer that two nested models share as it does two equal copies, and reads it back as those.
void mark_lookalikes(const Layer& model, std::multimap<std::string, const Layer*>& seen) {
  for (const Member& member : model.members) {
    Layer& layer = *member.layer;
    const auto [first, end] = seen.equal_range(member.name);
    if (std::any_of(first, end, [&](const auto& entry) { return entry.second == &layer; })) continue;
    const auto is_alike = [&](const auto& entry) {
      return std::ranges::equal(entry.second->weights, layer.weights, {}, &Weight::value, &Weight::value);
    };
    if (!layer.weights.empty() && std::any_of(first, end, is_alike)) layer.attrs["may_be_shared"] = true;
    seen.emplace(member.name, &layer);
    mark_lookalikes(layer, seen);
  }
}

/// A list that is too long for one attribute is split over several.
std::vector<std::string> weight_names(const Hdf5File& file, const std::string& group) {
  std::vector<std::string> names = file.strings(group, "weight_names");
  for (int part = 0;; ++part) {
    const std::vector<std::string> more = file.strings(group, text("weight_names{}", part));
    if (more.empty()) return names;
    names.insert(names.end(), more.begin(), more.end());
  }
}

}  // namespace

void read_weights_by_path(Model& model, const Hdf5File& file) {
  PathReader(file, model.version).read_members(*model.root, "");
}

void read_weights_in_order(Model& model, const Hdf5File& file) {
  for (const Member& member : model.root->members) {
    const std::string group = "model_weights/" + member.name;
    const std::vector<std::string> names = weight_names(file, group);
    const Listing listing(*member.layer, model.version);
    if (names.size() != listing.weights().size()) refuse_count(member, names.size(), listing.weights().size());
    for (size_t i = 0; i < names.size(); ++i) listing.weights()[i]->value = file.read(group + "/" + names[i]);
  }
  if (std::multimap<std::string, const Layer*> seen; model.version.major == 3) mark_lookalikes(*model.root, seen);
}

}  // namespace regraft::keras
