#include "formats/tf/variables.h"

#include <algorithm>
#include <filesystem>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "formats/tf/checkpoint/blocks.h"
#include "formats/tf/checkpoint/checkpoint.h"
#include "formats/tf/nodes.h"
#include "formats/tf/tables.h"
#include "formats/tf/trainable.h"
#include "formats/tf/values.h"
#include "ir/copy.h"
#include "ir/order.h"
#include "regraft/message.h"

namespace regraft::tf {
namespace {

/// What a restore op asks of a checkpoint.
struct Request {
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

  const Request* find(const ir::Node& variable) const {
    const auto entry = requests_.find(variable.output());
    return entry == requests_.end() ? nullptr : &entry->second;
  }

  struct SavedTable {
    ir::Node* table;
    Request keys;
    Request values;
  };
  const std::vector<SavedTable>& tables() const { return tables_; }

 private:
  /// `arguments` maps the parameters of the function being followed to the tensors that they stand for.
  void follow(const ir::Nodes& nodes, const ir::TensorMap& arguments) {
    for (const ir::Node* node : nodes) {
      if (is_op(*node, {"Assign", "AssignVariableOp"}) && node->inputs().size() == 2) {
        if (std::optional<Request> request = restored_from(origin(node->input(1), arguments), arguments)) {
          requests_.emplace(origin(node->input(0), arguments), std::move(*request));
        }
      } else if (is_op(*node, {"LookupTableImport", "LookupTableImportV2"}) && node->inputs().size() == 3) {
        ir::Node* table = table_behind(origin(node->input(0), arguments));
        const std::optional<Request> keys = restored_from(origin(node->input(1), arguments), arguments);
        const std::optional<Request> values = restored_from(origin(node->input(2), arguments), arguments);
        if (table && keys && values) tables_.push_back({table, *keys, *values});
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

  static std::optional<Request> restored_from(Tensor value, const ir::TensorMap& arguments) {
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
    return Request{string_at(1), string_at(2)};
  }

  std::unordered_map<Tensor, Request> requests_;
  std::vector<SavedTable> tables_;
  std::unordered_set<const ir::Graph*> followed_;
};

/// What a file says about its variables: which are trainable, and what their users call them.
class VariableCatalog {
 public:
  VariableCatalog(const ModelFile& file, const Objects& objects, const ir::Graph& graph) {
    const proto::MetaGraphDef& meta_graph = *file.meta_graph;
    const auto& collections = meta_graph.collection_def();
    is_explicit_ = meta_graph.has_object_graph_def() || collections.contains("variables");
    if (const auto entry = collections.find("trainable_variables"); entry != collections.end()) {
      is_explicit_ = true;
      read_collection(entry->second, graph);
    }
    if (file.training) read_objects(objects, *file.training, graph);
  }

  bool is_trainable(const ir::Node& variable) const {
    return is_explicit_ ? trainable_.contains(&variable) : !is_used_as_state(variable);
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

  /// Only the variables that a signature uses count.
  void read_objects(const Objects& objects, const TrainingRecord& record, const ir::Graph& graph) {
    const std::vector<bool> is_trainable = objects.trainable();
    for (const ir::Node* call : graph.nodes()) {
      if (!is_call(*call)) continue;
      for (const int id : objects.bound_inputs(attribute_or(*call, "f", call->op))) {
        const ir::Node* variable = objects[id].has_variable() ? graph.find_node(objects.node_of(id)) : nullptr;
        if (!variable) continue;
        if (is_trainable[id] && !record.frozen.contains(variable->name())) trainable_.insert(variable);
        if (const std::string& name = objects[id].variable().name(); !name.empty()) names_.emplace(variable, name);
      }
    }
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
  Restorer(ModelFile& file, const ir::Graph& graph, std::string path)
      : file_(file), trace_(*file.meta_graph, graph), path_(std::move(path)) {}

  /// Null if the variable is not saved, and has no constant to start from.
  Array value_of(const ir::Node& variable) {
    if (const Request* request = trace_.find(variable)) return restore(variable, *request);
    if (!open()) return {};
    if (!is_storable(checkpoint_->dtype(variable.name()))) return constant_initial_value(variable);
    return restore(variable, {variable.name()});
  }

  void restore_tables() {
    for (const auto& [table, keys, values] : trace_.tables()) {
      if (open() && is_storable(checkpoint_->dtype(keys.key)) && is_storable(checkpoint_->dtype(values.key)))
        fill_table(*table, checkpoint_->read(keys.key), checkpoint_->read(values.key));
    }
  }

  void keep_other_entries() {
    std::set<std::string> restored;
    for (const auto& [name, place] : file_.places) restored.insert(place.key);
    if (open()) file_.other_entries = checkpoint_->entries_except(restored);
  }

  void require() {
    if (path_.empty()) {
      fail(Error::Kind::missing_file,
           "a model in memory has no checkpoint beside it; name a prefix with the option 'checkpoint'");
    }
    if (!open()) {
      fail(Error::Kind::missing_file, "there is no checkpoint at {}; name its prefix with the option 'checkpoint'",
           quote(path_));
    }
  }

 private:
  Array restore(const ir::Node& variable, const Request& request) {
    require();
    if (!is_storable(checkpoint_->dtype(request.key))) {
      fail(Error::Kind::not_found, "the checkpoint {} has no value for {}", quote(path_), quote(request.key));
    }
    // The parts of a partitioned variable come one after another.
    if (request.key != last_key_) last_value_ = checkpoint_->read(last_key_ = request.key);
    const Shape& shape = last_value_.shape();
    const Block block = request.block.empty() ? Block{Shape(shape.size()), shape} : parse_block(request.block, shape);
    file_.places[variable.name()] = {request.key, shape, block};
    return request.block.empty() ? last_value_ : cut_out(last_value_, block);
  }

  bool open() {
    if (!std::exchange(looked_, true) && !path_.empty()) checkpoint_ = open_checkpoint(path_);
    return checkpoint_ != nullptr;
  }

  ModelFile& file_;
  RestoreTrace trace_;
  std::string path_;
  bool looked_ = false;
  std::unique_ptr<Checkpoint> checkpoint_;
  std::string last_key_;
  Array last_value_;
};

/// Empty for a model in memory.
std::optional<std::string> checkpoint_beside(const ModelFile& file) {
  std::filesystem::path path = file.path;
  if (path.empty() && file.kind != FileKind::graph) return "";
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

void restore_variables(ModelFile& file, const std::optional<std::string>& checkpoint, ir::Graph& graph) {
  const std::optional<std::string> path = checkpoint ? checkpoint : checkpoint_beside(file);
  if (!path) return;
  Restorer restorer(file, graph, *path);
  if (checkpoint) restorer.require();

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
    node->role = ir::Role::state;
    shared.emplace(attribute_or(*node, "shared_name", std::string()), node->cell);
  }

  restorer.restore_tables();
  if (file.kind != FileKind::graph) restorer.keep_other_entries();

  // A second handle with the same shared name is the same variable.
  shared.erase("");
  for (ir::Node* node : unsaved) {
    const auto entry = shared.find(attribute_or(*node, "shared_name", std::string()));
    if (entry == shared.end()) continue;
    node->cell = entry->second;
    node->role = ir::Role::state;
  }
}

void restore_through_copies(ModelFile& file, const Objects& objects, const ir::Graph& graph) {
  for (int id = 0; id < objects.count(); ++id) {
    ir::Node* used = graph.find_node(objects.node_of(id));
    ir::Node* copy = graph.find_node(objects.restored_node_of(id));
    if (!used || !copy || used->cell || !copy->cell || !is_variable(*used) || !used->inputs().empty()) continue;
    if (!compatible(used->output()->declared, copy->output()->declared)) continue;
    used->output()->declared = copy->output()->declared;
    used->cell = std::exchange(copy->cell, nullptr);
    used->role = std::exchange(copy->role, ir::Role::computed);
    file.places[used->name()] = file.places.at(copy->name());
    file.places.erase(copy->name());
  }
}

void name_variables(const ModelFile& file, const Objects& objects, ir::Graph& graph) {
  const VariableCatalog catalog(file, objects, graph);
  ir::Nodes variables = graph.nodes();
  std::erase_if(variables, [](const ir::Node* node) { return !is_variable(*node) || !node->cell; });
  // Of two handles of one variable, the one that was saved stands for it.
  std::stable_partition(variables.begin(), variables.end(),
                        [&](const ir::Node* node) { return file.places.contains(node->name()); });
  std::unordered_set<const Cell*> seen;
  for (ir::Node* node : variables) {
    if (!seen.insert(node->cell.get()).second) continue;
    if (is_inexact(node->cell->read().dtype()) && catalog.is_trainable(*node)) node->role = ir::Role::weight;
    const std::string& name = catalog.name_of(*node);
    if (!graph.find_node(name)) graph.add_alias(name, node->output());
    graph.add_alias(node->name(), node->output());
  }
}

}  // namespace regraft::tf
