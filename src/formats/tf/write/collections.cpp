// Collections name nodes as their file did. Since then a graft or a saved scope may have changed the start of every
// name, and the graph may hold several copies of one file.
#include <algorithm>
#include <set>

#include "formats/selection.h"
#include "formats/tf/model_file.h"
#include "formats/tf/nodes.h"
#include "formats/tf/write/meta_graph.h"

namespace regraft::tf {
namespace {

using NameList = google::protobuf::RepeatedPtrField<std::string>;

/// One copy of a file's nodes, in which `added` has taken the place of `removed` at the start of the names.
struct Copy {
  const ModelFile* file;
  std::string removed;
  std::string added;
  bool operator==(const Copy&) const = default;
};

std::optional<Copy> copy_of(const ir::Node& node) {
  const proto::NodeDef* definition = node_def_of(node);
  if (!definition) return std::nullopt;
  const std::string before = "/" + definition->name();
  const std::string after = "/" + node.name();
  const auto common =
      std::mismatch(before.rbegin(), before.rend(), after.rbegin(), after.rend()).first - before.rbegin();
  const size_t slash = before.find('/', before.size() - common);
  if (slash == std::string::npos) return std::nullopt;
  return Copy{&model_of(node), before.substr(1, slash), after.substr(1, after.size() - (before.size() - slash))};
}

class Renaming {
 public:
  Renaming(const Copy& copy, MetaGraphBuilder& builder) : copy_(copy), builder_(builder) {}

  /// Each of these returns whether what it renames has been written.

  bool rename(std::string& name) const {
    const ir::Node* node = find(name);
    if (node) name = *builder_.writer.name_of(*node) + name.substr(std::min(name.find(':'), name.size()));
    return node != nullptr;
  }

  bool rename(proto::CondContextDef& context) const {
    if (!rename(*context.mutable_pred_name()) || !rename(*context.mutable_pivot_name())) return false;
    context.set_context_name(rescoped(context.context_name()).value_or(context.context_name()));
    rename_contents(context);
    return true;
  }

  bool rename(proto::WhileContextDef& context) const {
    const ir::Node* merge = find(context.pivot_for_pred_name());
    if (!merge || !rename(*context.mutable_pivot_name()) || !rename(*context.mutable_pivot_for_body_name()))
      return false;
    rename(*context.mutable_pivot_for_pred_name());
    for (const ir::Node* before : predecessors(*merge)) {
      if (is_enter(*before)) context.set_context_name(attribute_or(*before, "frame_name", context.context_name()));
    }
    if (!rename(*context.mutable_maximum_iterations_name())) context.clear_maximum_iterations_name();
    rename_all(*context.mutable_loop_enter_names());
    rename_all(*context.mutable_loop_exit_names());
    rename_contents(context);
    return true;
  }

  bool rename(proto::ControlFlowContextDef& context) const {
    return context.has_cond_ctxt() ? rename(*context.mutable_cond_ctxt()) : rename(*context.mutable_while_ctxt());
  }

  template <class List>
  void rename_all(List& items) const {
    List kept;
    for (auto& item : items) {
      if (rename(item)) *kept.Add() = std::move(item);
    }
    items.Swap(&kept);
  }

 private:
  std::optional<std::string> rescoped(const std::string& name) const {
    if (!name.starts_with(copy_.removed)) return std::nullopt;
    return copy_.added + name.substr(copy_.removed.size());
  }

  /// The written node that gives a tensor of the file.
  const ir::Node* find(const std::string& tensor) const {
    const std::string name = tensor.substr(0, tensor.find(':'));
    const ir::Node* node = builder_.graph->find_node(rescoped(name).value_or(""));
    const bool is_it =
        node && node_def_of(*node) && &model_of(*node) == copy_.file && node_def_of(*node)->name() == name;
    return is_it && builder_.writer.name_of(*node) ? node : nullptr;
  }

  bool is_entered(const std::string& written) const {
    const proto::NodeDef* node = builder_.list.find(written.substr(0, written.find(':')));
    return node && (node->op() == "Enter" || node->op() == "RefEnter");
  }

  template <class Context>
  void rename_contents(Context& context) const {
    rename_all(*context.mutable_nested_contexts());
    const proto::ValuesDef& old = context.values_def();
    std::set<std::string> values;
    for (std::string value : old.values()) {
      if (!old.external_values().contains(value) && rename(value)) values.insert(value);
    }
    // What an Enter or a Switch brings in is whatever it reads now.
    proto::ValuesDef renamed;
    for (const std::string& key : sorted_keys(old.external_values())) {
      std::string outer = key;
      std::string inner = old.external_values().at(key);
      const ir::Node* border = find(inner);
      if (outer != inner && border && !border->inputs().empty()) {
        outer = with_index(builder_.writer.input_of(*border, 0));
      } else if (!rename(outer)) {
        continue;
      }
      if (!rename(inner)) continue;
      // An import under a scope looks up each of the values, and moves every Enter among them into this frame.
      const bool is_foreign = outer.starts_with(kUnboundInputPrefix) || is_entered(outer);
      if (!is_foreign) values.insert(outer);
      (*renamed.mutable_external_values())[outer] = inner;
    }
    for (const std::string& value : values) renamed.add_values(value);
    *context.mutable_values_def() = std::move(renamed);
  }

  const Copy& copy_;
  MetaGraphBuilder& builder_;
};

template <class Context>
NameList renamed_contexts(const NameList& items, const Renaming& renaming) {
  NameList renamed;
  for (const std::string& bytes : items) {
    Context context;
    if (parse_quietly(context, bytes) && renaming.rename(context)) renamed.Add(serialize(context));
  }
  return renamed;
}

}  // namespace

void MetaGraphBuilder::add_collections() {
  std::vector<Copy> copies;
  for (const ir::Node* node : nodes) {
    const std::optional<Copy> copy = copy_of(*node);
    if (copy && std::ranges::find(copies, *copy) == copies.end()) copies.push_back(*copy);
  }
  auto& collections = *model.meta_graph.mutable_collection_def();
  for (const Copy& copy : copies) {
    const Renaming renaming(copy, *this);
    for (const auto& [key, collection] : copy.file->meta_graph->collection_def()) {
      NameList contexts;
      if (key == "while_context")
        contexts = renamed_contexts<proto::WhileContextDef>(collection.bytes_list().value(), renaming);
      if (key == "cond_context")
        contexts = renamed_contexts<proto::CondContextDef>(collection.bytes_list().value(), renaming);
      if (!contexts.empty()) collections[key].mutable_bytes_list()->mutable_value()->MergeFrom(contexts);
      // The saver lists the variables itself.
      NameList names = key.ends_with("variables") ? NameList() : collection.node_list().value();
      renaming.rename_all(names);
      if (!names.empty()) collections[key].mutable_node_list()->mutable_value()->MergeFrom(names);
    }
  }
}

}  // namespace regraft::tf
