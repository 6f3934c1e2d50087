#include "tf/variables.h"

#include <algorithm>
#include <filesystem>
#include <unordered_map>
#include <unordered_set>

#include "array/fail.h"
#include "graph/copy.h"
#include "graph/order.h"
#include "tf/checkpoint/blocks.h"
#include "tf/checkpoint/checkpoint.h"
#include "tf/nodes.h"
#include "tf/values.h"

namespace regraft::tf {
namespace {

/// Where a checkpoint holds a variable.
struct Place {
  std::string key;
  /// For one part of a partitioned variable, which part.
  std::string block = {};
};

/// Finds each variable's place by following the file's own restore ops, since a key need not be its variable's name.
class RestoreTrace {
 public:
  RestoreTrace(const proto::MetaGraphDef& meta_graph, const ir::Graph& graph) {
    const std::string& name = meta_graph.saver_def().restore_op_name();
    ir::Node* restore = graph.find_node(name.substr(0, name.find(':')));
    follow(restore ? ir::ancestors({restore}) : graph.nodes(), {});
  }

  const Place* find(const ir::Node& variable) const {
    const auto entry = places_.find(variable.output());
    return entry == places_.end() ? nullptr : &entry->second;
  }

 private:
  /// `arguments` maps the parameters of the function being followed to the tensors that they stand for.
  void follow(const ir::Nodes& nodes, const ir::TensorMap& arguments) {
    for (const ir::Node* node : nodes) {
      if (is_op(*node, {"Assign", "AssignVariableOp"}) && node->inputs().size() == 2) {
        if (std::optional<Place> place = restored_from(origin(node->input(1), arguments), arguments)) {
          places_.emplace(origin(node->input(0), arguments), std::move(*place));
        }
      } else if (is_call(*node) && followed_.insert(&node->region()).second) {
        const Tensors& parameters = node->region().parameters();
        ir::TensorMap inner;
        for (size_t i = 0; i < std::min(parameters.size(), node->inputs().size()); ++i) {
          inner.emplace(parameters[i], origin(node->input(i), arguments));
        }
        follow(node->region().nodes(), inner);
      }
    }
  }

  static Tensor origin(Tensor tensor, const ir::TensorMap& arguments) {
    tensor = original_of(tensor);
    const auto outer = arguments.find(tensor);
    return outer == arguments.end() ? tensor : outer->second;
  }

  static std::optional<Place> restored_from(Tensor value, const ir::TensorMap& arguments) {
    const ir::Node& restore = value->producer();
    if (!is_op(restore, {"RestoreV2", "RestoreSlice", "Restore"})) return std::nullopt;
    const auto string_at = [&](size_t input) -> std::string {
      if (input >= restore.inputs().size()) return {};
      const ir::Node& constant = origin(restore.input(input), arguments)->producer();
      const auto* strings = find_attribute<std::vector<std::string>>(constant, "value");
      if (!strings || strings->empty()) return {};
      return (*strings)[std::min<size_t>(value->index(), strings->size() - 1)];
    };
    if (string_at(1).empty()) return std::nullopt;
    return Place{string_at(1), string_at(2)};
  }

  std::unordered_map<Tensor, Place> places_;
  std::unordered_set<const ir::Graph*> followed_;
};

/// What a file says about its variables: which are trainable, and what their users call them.
class Catalogue {
 public:
  Catalogue(const proto::MetaGraphDef& meta_graph, const ir::Graph& graph) {
    const auto& collections = meta_graph.collection_def();
    is_explicit_ = meta_graph.has_object_graph_def() || collections.contains("variables");
    if (const auto entry = collections.find("trainable_variables"); entry != collections.end()) {
      is_explicit_ = true;
      read_collection(entry->second, graph);
    }
    for (const ir::Node* node : graph.nodes()) {
      if (is_call(*node)) read_bindings(meta_graph.object_graph_def(), *node);
    }
  }

  bool is_trainable(const ir::Node& variable) const {
    return is_explicit_ ? trainable_.contains(&variable) : !is_used_as_state(variable.output());
  }

  const std::string& name_of(const ir::Node& variable) const {
    const auto entry = names_.find(&variable);
    return entry == names_.end() ? variable.name() : entry->second;
  }

 private:
  void read_collection(const proto::CollectionDef& collection, const ir::Graph& graph) {
    const auto add = [&](const std::string& name) {
      trainable_.insert(graph.find_node(name.substr(0, name.find(':'))));
    };
    for (const std::string& name : collection.node_list().value()) add(name);
    for (const std::string& bytes : collection.bytes_list().value()) {
      proto::VariableDef variable;
      if (!parse_quietly(variable, bytes)) fail("the list of trainable variables is damaged");
      add(variable.variable_name());
    }
  }

  /// TensorFlow 2 tells which object each of the last arguments of a function stands for.
  void read_bindings(const proto::SavedObjectGraph& objects, const ir::Node& call) {
    const auto function = objects.concrete_functions().find(attribute_or(call, "f", call.op));
    if (function == objects.concrete_functions().end()) return;
    const auto& bound = function->second.bound_inputs();
    if (std::ssize(call.inputs()) < bound.size()) return;
    auto input = call.inputs().end() - bound.size();
    for (const int id : bound) {
      const ir::Node& variable = (*input++)->producer();
      if (id < 0 || id >= objects.nodes_size() || !objects.nodes(id).has_variable()) continue;
      const proto::SavedVariable& saved = objects.nodes(id).variable();
      if (saved.trainable()) trainable_.insert(&variable);
      if (!saved.name().empty()) names_.emplace(&variable, saved.name());
    }
  }

  /// For a bare GraphDef, which says nothing: whether this is a running statistic, a counter or an optimizer's slot.
  static bool is_used_as_state(Tensor variable) {
    for (Tensors pending{variable}; !pending.empty();) {
      const Tensor tensor = pending.back();
      pending.pop_back();
      for (const ir::Node* user : tensor->users()) {
        const auto position = static_cast<size_t>(std::ranges::find(user->inputs(), tensor) - user->inputs().begin());
        const bool is_optimizer = updated_inputs(*user) > 0 && user->op.find("Apply") != std::string::npos;
        const bool accumulates = user->op.starts_with("AssignAdd") || user->op.starts_with("AssignSub");
        const bool is_statistic = user->op.starts_with("FusedBatchNorm") && position >= 3;
        if ((is_optimizer && position > 0) || (accumulates && position == 0) || is_statistic) return true;
        if (is_identity(*user) || is_op(*user, "ReadVariableOp")) pending.push_back(user->output());
      }
    }
    return false;
  }

  bool is_explicit_ = false;
  std::unordered_set<const ir::Node*> trainable_;
  std::unordered_map<const ir::Node*, std::string> names_;
};

/// The value of a variable that is never saved, such as a metric's total, if its initializer assigns a constant.
Array constant_initial_value(const ir::Node& variable) {
  for (const ir::Node* user : variable.output()->users()) {
    if (user->name() != variable.name() + "/Assign" || user->inputs().size() != 2) continue;
    const ir::Node& value = user->input(1)->producer();
    if (value.role == ir::Role::constant) return value.cell->read();
  }
  return {};
}

class Restorer {
 public:
  Restorer(const proto::MetaGraphDef& meta_graph, const ir::Graph& graph, std::string path)
      : trace_(meta_graph, graph), path_(std::move(path)) {}

  /// Null if the variable is not saved, and has no constant to start from.
  Array value_of(const ir::Node& variable) {
    const Place* place = trace_.find(variable);
    if (!place) {
      const bool is_saved = open() && is_storable(checkpoint_->dtype(variable.name()));
      if (is_saved) return checkpoint_->read(variable.name());
      return checkpoint_ ? constant_initial_value(variable) : Array();
    }
    require();
    if (!is_storable(checkpoint_->dtype(place->key))) {
      fail(Error::Kind::not_found, "the checkpoint {} has no value for {}", quote(path_), quote(place->key));
    }
    // The parts of a partitioned variable come one after another.
    if (place->block.empty() || place->key != last_key_) last_value_ = checkpoint_->read(last_key_ = place->key);
    return place->block.empty() ? last_value_ : cut_out(last_value_, parse_block(place->block, last_value_.shape()));
  }

  void require() {
    if (!open()) {
      fail(Error::Kind::missing_file, "there is no checkpoint at {}; name its prefix with the option 'checkpoint'",
           quote(path_));
    }
  }

 private:
  bool open() {
    if (!std::exchange(looked_, true)) checkpoint_ = open_checkpoint(path_);
    return checkpoint_ != nullptr;
  }

  RestoreTrace trace_;
  std::string path_;
  bool looked_ = false;
  std::unique_ptr<Checkpoint> checkpoint_;
  std::string last_key_;
  Array last_value_;
};

std::optional<std::string> checkpoint_beside(const ModelFile& file) {
  std::filesystem::path path = file.path;
  switch (file.kind) {
    case FileKind::saved_model: return path.parent_path() / "variables" / "variables";
    case FileKind::meta_graph:
      // Both `model.meta` and `model.meta.txt` go with `model`.
      if (path.stem().extension() == ".meta") path.replace_extension();
      return path.has_extension() ? path.replace_extension() : path.parent_path();
    default: return std::nullopt;
  }
}

}  // namespace

void restore_variables(const ModelFile& file, const std::optional<std::string>& checkpoint, ir::Graph& graph) {
  const std::optional<std::string> path = checkpoint ? checkpoint : checkpoint_beside(file);
  if (!path) return;
  Restorer restorer(*file.meta_graph, graph, *path);
  if (checkpoint) restorer.require();
  const Catalogue catalogue(*file.meta_graph, graph);

  std::unordered_map<std::string, std::shared_ptr<Cell>> shared;
  ir::Nodes unsaved;
  for (ir::Node* node : graph.nodes()) {
    if (!is_variable(*node) || !is_storable(node->output()->declared.dtype) || !node->inputs().empty()) continue;
    Type& declared = node->output()->declared;
    const Array value = restorer.value_of(*node);
    if (!value) {
      unsaved.push_back(node);
      continue;
    }
    if (!compatible(declared, Type::of(value))) {
      fail("the variable {} is {}, but the checkpoint {} holds {} for it", quote(node->name()), declared, quote(*path),
           value);
    }
    declared = Type::of(value);
    node->cell = std::make_shared<Cell>(value);
    node->role = is_float(value.dtype()) && catalogue.is_trainable(*node) ? ir::Role::weight : ir::Role::state;
    shared.emplace(attribute_or(*node, "shared_name", std::string()), node->cell);

    const std::string& name = catalogue.name_of(*node);
    if (!graph.find_node(name)) graph.add_alias(name, node->output());
    graph.add_alias(node->name(), node->output());
  }

  // A second handle with the same shared name is the same variable.
  shared.erase("");
  for (ir::Node* node : unsaved) {
    const auto entry = shared.find(attribute_or(*node, "shared_name", std::string()));
    if (entry == shared.end()) continue;
    node->cell = entry->second;
    node->role = ir::Role::state;
  }
}

}  // namespace regraft::tf
