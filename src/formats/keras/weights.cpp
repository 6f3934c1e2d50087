#include "formats/keras/weights.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <map>
#include <set>
#include <sstream>
#include <utility>

#include "formats/keras/adapters.h"
#include "regraft/message.h"

namespace regraft::keras {
namespace {

[[noreturn]] void refuse_count(const Member& member, size_t found, size_t expected) {
  fail("layer {} ({}) has {} weights in the file, but Keras's own has {}; {}", quote(member.name), member.layer->op,
       found, expected,
       found == 0 ? "build the model before saving it"
                  : "if it is a custom or a quantised one, write a SavedModel with model.export()");
}

using VisitLayer = std::function<void(const Member&, const std::string& group)>;

/// Visits each layer that is no model, with its group in a .keras archive. A shared one is stored where it is first
/// met.
void visit_groups(const Layer& parent, const std::string& prefix, Version version, std::set<const Layer*>& seen,
                  const VisitLayer& visit) {
  std::map<std::string, int> counts;
  for (const Member& member : parent.members) {
    const Layer& layer = *member.layer;
    const bool is_new = seen.insert(&layer).second;
    if (layer.kind == Layer::Kind::function || (!is_new && version.major == 2)) continue;
    const std::string name = name_in_archive(layer.op, counts[layer.op]++);
    const std::string group = prefix + (parent.kind == Layer::Kind::wrapper ? "layer/" : text("layers/{}/", name));
    if (!is_new) continue;
    layer.kind == Layer::Kind::plain ? visit(member, group) : visit_groups(layer, group, version, seen, visit);
  }
}

/// Where an archive has a weight.
struct Path {
  Weight* weight;
  std::string path;
  /// Whether the weight has an earlier one.
  bool is_copy = false;
};

/// Of the layer's own weights. Keras 2 keeps the projections of an attention in private attributes.
std::vector<Path> paths_in(const std::string& group, Layer& layer, bool hides_projections = false) {
  std::vector<Path> paths;
  std::map<std::string, int> counts;
  for (Weight& weight : layer.weights) {
    if (weight.storage == Weight::Storage::merged) continue;
    const char* prefix = hides_projections && weight.group.ends_with("_dense/") ? "_" : "";
    const std::string key =
        weight.storage == Weight::Storage::by_name ? weight.name : text("{}", counts[weight.group]++);
    paths.push_back({&weight, text("{}{}{}vars/{}", group, prefix, weight.group, key)});
    if (weight.storage == Weight::Storage::twice)
      paths.push_back({&weight, text("{}vars/{}", group, counts[""]++), true});
  }
  return paths;
}

class PathReader {
 public:
  explicit PathReader(const Hdf5File& file) : file_(file) {
    for (const std::string& path : file.datasets()) datasets_.emplace(plain_path(path), path);
  }

  void operator()(const Member& member, const std::string& prefix) {
    size_t found = 0;
    for (auto entry = datasets_.lower_bound(prefix); entry != datasets_.end() && entry->first.starts_with(prefix);
         ++entry)
      found += entry->first.find("generator/", prefix.size()) == std::string::npos;
    std::vector<Weight>& weights = member.layer->weights;
    if (found == 0 && !weights.empty() && find_twin(member)) return;
    stored_.emplace(member.name, member.layer.get());
    const std::vector<Path> paths = paths_in(prefix, *member.layer);
    if (found != paths.size()) refuse_count(member, found, paths.size());
    for (const auto& [weight, path, is_copy] : paths) {
      const auto entry = datasets_.find(path);
      if (!is_copy) weight->value = file_.read(entry == datasets_.end() ? path : entry->second);
    }
    start_adapter(Config(member.layer->op, member.layer->attrs, {}), weights, prefix);
  }

 private:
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
  std::map<std::string, std::string> datasets_;
  std::multimap<std::string, const Layer*> stored_;
};

/// A layer's weights in the order of a .h5 file: those that are trained, and then the others.
class WeightOrder {
 public:
  WeightOrder(Layer& layer, Version version) : version_(version) {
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
void mark_possibly_shared(const Layer& model, std::multimap<std::string, const Layer*>& seen) {
  for (const Member& member : model.members) {
    Layer& layer = *member.layer;
    const auto [first, end] = seen.equal_range(member.name);
    if (std::any_of(first, end, [&](const auto& entry) { return entry.second == &layer; })) continue;
    const auto is_alike = [&](const auto& entry) {
      return std::ranges::equal(entry.second->weights, layer.weights, {}, &Weight::value, &Weight::value);
    };
    if (!layer.weights.empty() && std::any_of(first, end, is_alike)) layer.attrs["may_be_shared"] = true;
    seen.emplace(member.name, &layer);
    mark_possibly_shared(layer, seen);
  }
}

}  // namespace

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

void read_weights_by_path(Model& model, const Hdf5File& file) {
  std::set<const Layer*> seen;
  visit_groups(*model.root, "", model.version, seen, PathReader(file));
}

void read_vocabularies(Model& model, const std::function<std::optional<std::string>(const std::string&)>& read_member) {
  std::set<const Layer*> seen;
  visit_groups(*model.root, "", model.version, seen, [&](const Member& member, const std::string& group) {
    Attributes& options = member.layer->attrs;
    const std::string inner = "assets/" + group + "_lookup_layer/vocabulary.txt";
    if (const std::optional<std::string> words = read_member(inner)) model.assets[inner] = *words;
    const std::string path = "assets/" + group + "vocabulary.txt";
    const std::optional<std::string> lines = read_member(path);
    if (!lines) return;
    std::istringstream stream(model.assets[path] = *lines);
    if (member.layer->op != "IntegerLookup") return;
    options["vocabulary"] = Shape(std::istream_iterator<int64_t>(stream), {});
    if (!stream.eof()) fail("{} must hold one integer on each line", path);
  });
}

void read_weights_in_order(Model& model, const Hdf5File& file) {
  for (const Member& member : model.root->members) {
    const std::string group = "model_weights/" + member.name;
    const std::vector<std::string> names = file.strings(group, "weight_names");
    const WeightOrder order(*member.layer, model.version);
    if (names.size() != order.weights().size()) refuse_count(member, names.size(), order.weights().size());
    for (size_t i = 0; i < names.size(); ++i) order.weights()[i]->value = file.read(group + "/" + names[i]);
  }
  if (std::multimap<std::string, const Layer*> seen; model.version.major == 3) mark_possibly_shared(*model.root, seen);
}

void keep_only_shapes(Model& model) {
  std::set<const Layer*> seen;
  visit_groups(*model.root, "", model.version, seen, [&](const Member& member, const std::string& group) {
    for (const Path& place : paths_in(group, *member.layer, model.version.major == 2))
      model.weight_shapes[place.path] = place.weight->value.shape();
    for (Weight& weight : member.layer->weights) weight.value = {};
  });
}

std::unordered_map<const Weight*, Attributes> places_of(const Model& model) {
  std::unordered_map<const Weight*, Attributes> places;
  std::set<const Layer*> seen;
  visit_groups(*model.root, "", model.version, seen, [&](const Member& member, const std::string& group) {
    for (const auto& [weight, path, is_copy] : paths_in(group, *member.layer, model.version.major == 2))
      places[weight][is_copy ? kCopyAttribute : kPathAttribute] = path;
  });
  int64_t layers = 0;
  for (const Member& member : model.root->members) {
    const WeightOrder order(*member.layer, model.version);
    for (int64_t position = 0; const Weight* weight : order.weights()) {
      auto& positions = std::get<Shape>(places[weight].try_emplace(kPositionsAttribute, Shape()).first->second);
      positions.insert(positions.end(), {layers, position++});
      std::get<std::vector<std::string>>(
          places[weight].try_emplace(kLayersAttribute, std::vector<std::string>()).first->second)
          .push_back(member.name);
    }
    layers += order.weights().empty() ? 0 : 1;
  }
  return places;
}

}  // namespace regraft::keras
