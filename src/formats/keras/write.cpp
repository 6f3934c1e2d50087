// No description is made from a graph. The file's own is built again and laid beside it, which finds each weight and
// any edit.
#include "formats/keras/write.h"

#include <zip.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "formats/keras/adapters.h"
#include "formats/keras/build.h"
#include "formats/keras/dialect.h"
#include "formats/keras/json.h"
#include "formats/keras/read.h"
#include "formats/keras/weights.h"
#include "ir/queries.h"
#include "regraft/message.h"
#include "regraft/named.h"

namespace regraft::keras {
namespace {

[[noreturn]] void refuse_edit(const std::string& reason) {
  unsupported("{}, and a .keras file takes only new weights or a new head; save a SavedModel instead", reason);
}

std::shared_ptr<const Model> model_behind(const NamedTensors& outputs) {
  for (const ir::Node* node : ir::nodes_behind(outputs)) {
    if (is_keras(*node)) return static_cast<const KerasDialect&>(*node->dialect).model();
  }
  unsupported("only a model from a .keras or .h5 file can be saved as .keras; save a SavedModel instead");
}

Shape static_sizes(const PartialShape& shape) {
  Shape sizes;
  for (const Dim& size : shape.value_or(Dims())) sizes.push_back(size.is_static() ? size.size() : -1);
  return sizes;
}

/// Unlike `==`, it takes an open size or a NaN for its like.
bool is_same_option(const Attributes::value_type& a, const Attributes::value_type& b) {
  if (a.first != b.first || a.second.index() != b.second.index()) return false;
  if (const auto* shape = std::get_if<PartialShape>(&a.second))
    return static_sizes(*shape) == static_sizes(std::get<PartialShape>(b.second));
  const auto* number = std::get_if<double>(&a.second);
  return number && std::isnan(*number) ? std::isnan(std::get<double>(b.second)) : a.second == b.second;
}

/// Pairs each tensor of the file's graph with one of the graph to save, from the outputs backwards.
class Correspondence {
 public:
  Correspondence(const std::shared_ptr<const Model>& model, const NamedTensors& inputs, const NamedTensors& outputs)
      : model_(*model) {
    build(model, "", original_);
    if (keys_of(outputs) != keys_of(original_.outputs))
      refuse_edit(
          text("its outputs are {}, where the file has {}", quote_names(outputs), quote_names(original_.outputs)));
    for (size_t i = 0; i < outputs.size(); ++i) pair(original_.outputs[i].second, outputs[i].second);
    while (!pending_.empty()) {
      const ir::Node* old = pending_.back();
      pending_.pop_back();
      compare(*old, *counterparts_.at(old));
    }
    for (const auto& [name, input] : original_.inputs) {
      const auto read = counterparts_.find(&input->producer());
      if (read != counterparts_.end() && std::ranges::count(inputs, std::pair(name, read->second->output())) == 0)
        refuse_edit(text("its input {} has been renamed or left out", quote(name)));
    }
  }

  /// By their paths in the archive.
  NamedArrays weights() const {
    NamedArrays arrays;
    for (const ir::Node* old : original_.nodes()) {
      const auto* path = find_attribute<std::string>(*old, kPathAttribute);
      if (!path) continue;
      const auto leaf = counterparts_.find(old);
      if (leaf == counterparts_.end()) refuse_edit(text("no output uses the weight {}", quote(old->name())));
      const Array value = merged_value(*leaf->second);
      arrays.emplace_back(*path, value);
      if (const auto* copy = find_attribute<std::string>(*old, kCopyAttribute)) arrays.emplace_back(*copy, value);
      Shape expected = model_.weight_shapes.at(*path);
      for (const ir::Node* layer : old->output()->users()) {
        if (widths_.contains(layer->name())) expected.back() = widths_.at(layer->name()).second;
      }
      if (value.shape() != expected) refuse_edit(text("the weight {} has another shape", quote(old->name())));
    }
    return arrays;
  }

  /// For each layer that has another number of outputs, the option that says so and its value.
  using Widths = std::map<std::string, std::pair<std::string, int64_t>>;
  const Widths& widths() const { return widths_; }

 private:
  void pair(Tensor old, Tensor now) {
    const auto [entry, is_new] = counterparts_.emplace(&old->producer(), &now->producer());
    if (entry->second != &now->producer() || old->index() != now->index() ||
        (is_new && !taken_.insert(entry->second).second))
      refuse_edit(text("{} stands where the file has {}", quote(now.name()), quote(old->name())));
    if (is_new) pending_.push_back(entry->first);
  }

  void compare(const ir::Node& old, const ir::Node& now) {
    const std::string name = quote(old.name());
    if (old.cell ? !now.cell : !is_keras(now) || now.op != old.op || now.name() != old.name())
      refuse_edit(text("{} stands where the file has {}", now.describe(), name));
    if (old.role == ir::Role::constant && old.cell->read() != now.cell->read())
      refuse_edit(text("the constant {} has another value", name));
    if (old.cell) return;

    Attributes attrs = old.attrs;
    if (const char* option = width_option(old); option && now.attrs.contains(option)) {
      const int64_t width = config_of(now).integer(option);
      if (width != config_of(old).integer(option)) widths_[old.name()] = {option, width};
      attrs[option] = width;
    }
    if (!std::ranges::equal(attrs, now.attrs, is_same_option))
      refuse_edit(text("the layer {} has other options", name));
    if (old.role == ir::Role::input &&
        static_sizes(old.output()->declared.shape) != static_sizes(now.output()->declared.shape))
      refuse_edit(text("the input {} has another shape", name));
    if (old.op == "NestedInput") check_nested_input(now);
    for (size_t i = 0; i < old.inputs().size(); ++i) {
      if (old.input(i)) pair(old.input(i), now.input(i));
    }
  }

  /// Keras holds a nested model to the size that it was built for.
  static void check_nested_input(const ir::Node& node) {
    const Config config = config_of(node);
    const Shape stated = config.integers(config.whichever({"batch_shape", "batch_input_shape"}), Shape());
    const Shape given = static_sizes(node.output().shape());
    if (stated.size() > 1 && stated.size() == given.size() && std::min(stated.back(), given.back()) >= 0 &&
        stated.back() != given.back())
      refuse_edit(text("the nested model's input {} is given another size", quote(node.name())));
  }

  const Model& model_;
  ir::Graph original_;
  std::unordered_map<const ir::Node*, const ir::Node*> counterparts_;
  std::unordered_set<const ir::Node*> taken_;
  std::vector<const ir::Node*> pending_;
  Widths widths_;
};

/// In the layers of a model or a wrapper whose nodes are named with `prefix`.
void restate_widths(OrderedJson& parent, const std::string& prefix, const Correspondence::Widths& widths) {
  const auto visit = [&](OrderedJson& layer) {
    if (!layer.contains("config") || !layer["config"].is_object()) return;
    const std::string name = prefix + layer.value("name", layer["config"].value("name", ""));
    if (const auto width = widths.find(name); width != widths.end())
      layer["config"][width->second.first] = width->second.second;
    restate_widths(layer, name + "/", widths);
  };
  OrderedJson& config = parent["config"];
  if (config.contains("layer")) visit(config["layer"]);
  if (!config.is_array() && !config.contains("layers")) return;
  for (OrderedJson& layer : config.is_array() ? config : config["layers"]) visit(layer);
}

std::string description_of(const Model& model, const Correspondence::Widths& widths) {
  return amend_json(model.description, [&](OrderedJson& root) {
    restate_widths(root, "", widths);
    // The optimizer's state is not kept, and the loss may not suit a new head.
    root.erase("compile_config");
    // A .h5 file names no modules. Keras needs that of the root, and reads the layers either way.
    if (root.contains("module")) return;
    const bool is_sequential = model.root->op == "Sequential";
    const char* functional =
        model.version.major == 2 ? "tf_keras.src.engine.functional" : "keras.src.models.functional";
    root["module"] = is_sequential ? "keras" : functional;
    if (!is_sequential) root["registered_name"] = root["class_name"] = "Functional";
  });
}

void write_archive(const std::string& path, const std::map<std::string, std::string>& members) {
  replace_together(path, [&](const std::string& folder) {
    const std::filesystem::path part = folder / std::filesystem::path(path).filename();
    std::unique_ptr<zip_t, void (*)(zip_t*)> zip(zip_open(part.c_str(), ZIP_CREATE, nullptr), zip_discard);
    if (!zip) fail(Error::Kind::file, "cannot write {}", path);
    for (const auto& [name, bytes] : members) {
      zip_source_t* source = zip_source_buffer(zip.get(), bytes.data(), bytes.size(), 0);
      const zip_int64_t index = source ? zip_file_add(zip.get(), name.c_str(), source, 0) : -1;
      if (index < 0) throw std::bad_alloc();
      zip_set_file_compression(zip.get(), index, ZIP_CM_STORE, 0);
      // So that the same graph gives the same bytes.
      constexpr zip_uint16_t kFirstOfJanuary1980 = 1U << 5U | 1U;
      zip_file_set_dostime(zip.get(), index, 0, kFirstOfJanuary1980, 0);
    }
    zip_t* const closing = zip.release();
    if (zip_close(closing) == 0) return;
    zip.reset(closing);
    fail(Error::Kind::file, "cannot write {}: {}", path, zip_strerror(closing));
  });
}

}  // namespace

void write(const SaveRequest& request, const std::string& path) {
  const SaveOptions& options = request.options;
  if (options.scope) refuse_edit("a scope is only part of a model");
  const NamedTensors outputs = options.outputs.value_or(request.graph.outputs);
  const std::shared_ptr<const Model> model = model_behind(outputs);
  const Correspondence found(model, options.inputs.value_or(request.graph.inputs), outputs);
  std::map<std::string, std::string> members = model->assets;
  members[kMetadata] = Json{{"keras_version", model->release}}.dump();
  members[kConfig] = description_of(*model, found.widths());
  // Keras 2 insists on a group for the weights of the model itself.
  members[kWeights] = encode_hdf5({.datasets = found.weights(), .empty_groups = {"vars"}, .lists = {}});
  write_archive(path, members);
}

}  // namespace regraft::keras
