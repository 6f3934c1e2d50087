#include "formats/tf/write/kept.h"

#include <algorithm>
#include <unordered_set>
#include <variant>

#include "formats/tf/flow/passes.h"
#include "formats/tf/model_file.h"
#include "formats/tf/nodes.h"
#include "formats/tf/tables.h"
#include "formats/tf/values.h"
#include "formats/tf/write/node_list.h"
#include "ir/calls.h"
#include "ir/order.h"
#include "regraft/message.h"

namespace regraft::tf {
namespace {

/// Whether what a tensor is a copy of is no variable or other resource in the file that is being written.
bool is_plain_value(Tensor tensor, Storage storage) {
  const ir::Node& origin = definition_of(tensor)->producer();
  if (!origin.cell || is_table(origin)) return !is_tf(origin);
  return storage == Storage::constants || origin.role == ir::Role::constant;
}

bool loses_handle(const ir::Node& node, Storage storage) {
  for (size_t i = 0; i < node.inputs().size(); ++i) {
    if (takes_handle(node, i) && is_plain_value(node.input(i), storage)) return true;
  }
  return false;
}

bool takes_reference(const ir::Node& node) {
  return !node.inputs().empty() && !takes_handle(node, 0) &&
         (assigns_variable(node) || is_op(node, "IsVariableInitialized"));
}

bool loses_reference(const ir::Node& node, Storage storage) {
  const ir::Node& origin = definition_of(node.input(0))->producer();
  return is_plain_value(node.input(0), storage) || (origin.cell && !is_op(origin, {"Variable", "VariableV2"}));
}

bool is_saver_root(const ir::Node& node) {
  const proto::NodeDef* definition = node_def_of(node);
  if (!definition) return false;
  const proto::SaverDef& saver = model_of(node).meta_graph->saver_def();
  const auto is_named = [&](const std::string& name) { return with_index(name) == with_index(definition->name()); };
  return is_named(saver.restore_op_name()) || is_named(saver.save_tensor_name());
}

bool is_original(const ir::Node& node, const std::string& name, const proto::AttrValue& original) {
  // A cell has taken the elements over.
  if (node.cell && name == "value") return true;
  const Attribute& now = node.attrs.at(name);
  const Attribute then = to_attribute(original);
  if (now == then) return true;
  // An unknown size or a NaN is not equal to itself, but its encoding is.
  const auto both_are = [&]<class T>(const T&) {
    return std::holds_alternative<T>(now) && std::holds_alternative<T>(then);
  };
  return (both_are(PartialShape()) || both_are(std::vector<PartialShape>()) || both_are(0.0) ||
          both_are(std::vector<double>())) &&
         serialize(encode_attribute(now)) == serialize(encode_attribute(then));
}

/// Those that have not been edited stay as they are, since an Attribute does not hold all that a file can say.
void update_attributes(const ir::Node& node, proto::NodeDef& definition) {
  for (const std::string& name : sorted_keys(definition.attr())) {
    if (!node.attrs.contains(name)) definition.mutable_attr()->erase(name);
  }
  for (const auto& [name, value] : node.attrs) {
    const bool is_new = !definition.attr().contains(name);
    proto::AttrValue& written = attribute(definition, name);
    if (!is_new && is_original(node, name, written)) continue;
    if (written.has_tensor() || written.has_func() || !written.list().b().empty() || !written.list().func().empty())
      unsupported("a change to the attribute {} cannot be written; replace the node's outputs instead", quote(name));
    written = encode_attribute(value);
  }
}

}  // namespace

bool has_original_attributes(const ir::Node& node, const proto::NodeDef& definition) {
  return node.attrs.size() == definition.attr().size() && std::ranges::all_of(node.attrs, [&](const auto& entry) {
           const auto original = definition.attr().find(entry.first);
           return original != definition.attr().end() && is_original(node, entry.first, original->second);
         });
}

bool takes_handle(const ir::Node& node, size_t input) {
  const proto::NodeDef* definition = node_def_of(node);
  if (!definition) return false;
  if (node.op.starts_with("Resource") || node.op.ends_with("VariableOp") || node.op.starts_with("Rng") ||
      is_op(node, {"VarIsInitializedOp", "VariableShape", "DisableCopyOnRead", "DestroyResourceOp"})) {
    return input < std::max<size_t>(updated_inputs(node), 1);
  }
  for (const char* name : {"Tin", "T"}) {
    const auto entry = definition->attr().find(name);
    if (entry == definition->attr().end()) continue;
    if (!entry->second.has_list()) return input == 0 && entry->second.type() == proto::DT_RESOURCE;
    const int position = static_cast<int>(input) - (is_choice(node) ? 1 : 0);
    const auto& types = entry->second.list().type();
    return position >= 0 && position < types.size() && types[position] == proto::DT_RESOURCE;
  }
  return is_op(node.input(input)->producer(), "VarHandleOp");
}

bool can_keep(const ir::Node& node, Storage storage) {
  if (!is_tf(node) || ir::has_edited_body(node) || (takes_reference(node) && loses_reference(node, storage)))
    return false;
  return !loses_handle(node, storage) || is_identity(node) || is_switch(node) || is_op(node, "ReadVariableOp");
}

bool changes_variable(const ir::Node& node) {
  return node.regions.empty() ? assigns_variable(node) : changes_state(node);
}

proto::NodeDef kept_definition(const ir::Node& node, Storage storage) {
  proto::NodeDef definition = node_def_of(node) ? *node_def_of(node) : proto::NodeDef();
  definition.set_op(node.op);
  definition.clear_input();
  update_attributes(node, definition);
  // Colocation names other nodes, which may be gone, and only matters for placing a graph on several devices.
  definition.mutable_attr()->erase("_class");
  const bool is_reshaped = std::ranges::any_of(node.outputs(), [](Tensor output) { return !output->declared.shape; });
  if (is_reshaped || node.role == ir::Role::input || is_table(node)) {
    definition.mutable_attr()->erase("_output_shapes");
  } else if (definition.attr().contains("_output_shapes") && !is_variable(node)) {
    // `input_shapes` may have made them unknown.
    auto& shapes = *attribute(definition, "_output_shapes").mutable_list();
    shapes.clear_shape();
    for (const Tensor output : node.outputs()) *shapes.add_shape() = encode(output->declared.shape);
  }

  if (node.op.starts_with("Ref") && !node.inputs().empty() && loses_reference(node, storage)) {
    definition.set_op(node.op.substr(3));
  } else if (loses_handle(node, storage)) {
    if (is_op(node, "ReadVariableOp")) definition.set_op("Identity");
    definition.mutable_attr()->erase("dtype");
    definition.mutable_attr()->erase("_output_shapes");
    attribute(definition, "T").set_type(encode(definition_of(node.input(0)).dtype()));
  }
  return definition;
}

ir::Nodes without_savers(const ir::Graph& graph) {
  ir::Nodes roots = graph.nodes();
  std::erase_if(roots, [](const ir::Node* node) { return !is_saver_root(*node); });
  const ir::Nodes for_savers = ir::ancestors(roots);
  std::unordered_set<const ir::Node*> doubtful(for_savers.begin(), for_savers.end());
  ir::Nodes needed = graph.nodes();
  std::erase_if(needed, [&](const ir::Node* node) { return doubtful.contains(node) && !is_variable(*node); });
  for (const auto& [key, output] : graph.outputs) {
    if (!is_saver_root(output->producer())) needed.push_back(&output->producer());
  }
  needed = ir::ancestors(needed);
  std::ranges::sort(needed, {}, &ir::Node::id);
  return needed;
}

}  // namespace regraft::tf
