#include "formats/tf/init_op.h"

#include <algorithm>
#include <unordered_set>

#include "formats/tf/flow/passes.h"
#include "formats/tf/nodes.h"
#include "formats/tf/values.h"
#include "ir/order.h"
#include "regraft/message.h"

namespace regraft::tf {
namespace {

/// The variables that running the node may change.
ir::Nodes variables_changed_by(ir::Node* effect) {
  ir::Nodes variables;
  for (const ir::Node* node : ir::ancestors({effect})) {
    const size_t count = assigns_variable(*node)                          ? updated_inputs(*node)
                         : !node->regions.empty() && changes_state(*node) ? node->inputs().size()
                                                                          : 0;
    for (size_t i = 0; i < count; ++i) {
      if (ir::Node& source = definition_of(node->input(i))->producer(); is_variable(source))
        variables.push_back(&source);
    }
  }
  return variables;
}

/// What a group stands for, as far as it changes variables.
ir::Nodes assignments_in(ir::Node& group) {
  ir::Nodes effects;
  std::unordered_set<const ir::Node*> seen;
  for (ir::Nodes pending{&group}; !pending.empty();) {
    ir::Node* node = pending.back();
    pending.pop_back();
    if (!seen.insert(node).second) continue;
    if (is_op(*node, "NoOp")) {
      pending.insert(pending.end(), node->control_inputs().begin(), node->control_inputs().end());
    } else if (!variables_changed_by(node).empty()) {
      effects.push_back(node);
    }
  }
  std::ranges::sort(effects, {}, &ir::Node::id);
  return effects;
}

/// A variable must have a value to be assigned one. Returns those that got one only for that.
ir::Nodes fill_unsaved(const ir::Nodes& effects) {
  ir::Nodes filled;
  for (ir::Node* effect : effects) {
    for (ir::Node* variable : variables_changed_by(effect)) {
      const Type& type = variable->output()->declared;
      if (variable->cell || !is_storable(type.dtype) || !type.is_static() || !variable->inputs().empty()) continue;
      variable->cell = std::make_shared<Cell>(Array::zeros(type.dtype, type.static_shape()));
      variable->role = ir::Role::state;
      filled.push_back(variable);
    }
  }
  return filled;
}

}  // namespace

ir::Node* find_init_op(const proto::MetaGraphDef& meta_graph, const ir::Graph& graph) {
  constexpr const char* kKey = "__saved_model_init_op";
  const auto named = [&](const std::string& name) { return graph.find_node(name.substr(0, name.find(':'))); };
  if (const auto init = meta_graph.signature_def().find(kKey); init != meta_graph.signature_def().end()) {
    if (init->second.outputs().contains(kKey)) return named(init->second.outputs().at(kKey).name());
  }
  for (const char* key : {"saved_model_main_op", "legacy_init_op"}) {
    const auto listed = meta_graph.collection_def().find(key);
    if (listed != meta_graph.collection_def().end() && !listed->second.node_list().value().empty())
      return named(listed->second.node_list().value(0));
  }
  return nullptr;
}

void run_init_op(ModelFile& file, ir::Graph& graph, const Runner& run) {
  ir::Node* op = file.kind == FileKind::saved_model ? find_init_op(*file.meta_graph, graph) : nullptr;
  const ir::Nodes effects = op ? assignments_in(*op) : ir::Nodes();
  if (effects.empty()) return;
  const ir::Nodes unsaved = fill_unsaved(effects);
  const auto is_saved = [&](const ir::Node* variable) { return file.places.contains(variable->name()); };
  try {
    run(effects);
  } catch (const Error&) {
    // The model may well do without whatever cannot be run.
    for (ir::Node* effect : effects) {
      try {
        run({effect});
      } catch (const Error& error) {
        if (std::ranges::any_of(variables_changed_by(effect), is_saved))
          throw error.within("its init op changes its variables, and cannot be run");
      }
    }
  }
  for (ir::Node* variable : unsaved) {
    if (variable->cell->version() > 0) continue;
    variable->cell = nullptr;
    variable->role = ir::Role::computed;
  }
  file.init_op_overwrites = std::ranges::any_of(
      graph.nodes(), [&](const ir::Node* node) { return node->cell && is_saved(node) && node->cell->version() > 0; });
}

}  // namespace regraft::tf
