// Renaming a node or a tensor, with the names that follow from its own.
#include <algorithm>

#include "edit/drafts.h"
#include "edit/transaction.h"
#include "ir/lookup.h"
#include "regraft/graph.h"
#include "regraft/message.h"

namespace regraft {
namespace {

bool is_named_after_node(Tensor tensor) {
  const std::string& node = tensor->producer().name();
  return tensor->name() == node || tensor->name() == text("{}:{}", node, tensor->index());
}

/// Whether another tensor has this very name, hidden behind a key of the graph's interface.
bool is_hidden(const ir::Graph& graph, const std::string& name, Tensor owner) {
  for (const ir::Node* node : graph.nodes()) {
    for (const Tensor output : node->outputs()) {
      if (output != owner && output->name() == name) return true;
    }
  }
  return std::ranges::any_of(graph.aliases(),
                             [&](const auto& alias) { return alias.first == name && alias.second != owner; });
}

void check_free(const ir::Graph& graph, const std::string& name, Tensor owner) {
  if (name.empty()) fail("a name cannot be empty");
  const Tensor holder = graph.find_tensor(name);
  if (holder && (holder != owner || is_hidden(graph, name, owner)))
    fail("the graph already has a tensor named {}", quote(name));
}

void rename_keys(Tensor tensor, const std::string& old_key, const std::string& new_key) {
  for (NamedTensors* interface : {&tensor->graph().inputs, &tensor->graph().outputs}) {
    if (std::ranges::count(*interface, new_key, &NamedTensors::value_type::first) > 0) continue;
    for (auto& [key, listed] : *interface) {
      if (listed == tensor && key == old_key) key = new_key;
    }
  }
}

/// A weight is listed under its alias if it has one, so `alias` takes the place of those that the tensor had.
void set_names(Tensor tensor, const std::string& name, const std::string& alias) {
  ir::Graph& graph = tensor->graph();
  const size_t aliases = graph.aliases().size();
  graph.remove_aliases([&](Tensor other) { return other == tensor; });
  rename_keys(tensor, tensor->name(), name);
  if (tensor->name() != name) graph.set_name(tensor, name);
  if (graph.aliases().size() < aliases) graph.add_alias(alias, tensor);
}

}  // namespace

void Graph::rename(Node node, const std::string& name) {
  ir::Node& subject = *node.operator->();
  ir::Graph& home = home_of(*graph_, subject);
  if (name.empty()) fail("a name cannot be empty");
  const std::string old_name = subject.name();
  if (name == old_name) return;
  NamedTensors followers;
  for (const Tensor output : subject.outputs()) {
    if (!is_named_after_node(output)) continue;
    check_free(home, followers.emplace_back(name + output->name().substr(old_name.size()), output).first, output);
    // A bare name finds the first output.
    if (output->index() == 0) check_free(home, name, output);
  }

  home.set_name(subject, name);
  for (const auto& [new_name, output] : followers) {
    if (output->index() == 0) rename_keys(output, old_name, name);
    set_names(output, new_name, output->index() == 0 ? name : new_name);
  }
  publish(home);
  graph_->note_edit();
}

void Graph::rename(Tensor tensor, const std::string& name) {
  check_free(home_of(*graph_, tensor), name, tensor);
  if (tensor->index() == 0 && is_named_after_node(tensor)) {
    const bool spells_out_index = tensor->name() != tensor->producer().name() && name.ends_with(":0");
    rename(tensor.node(), name.substr(0, name.size() - (spells_out_index ? 2 : 0)));
  } else {
    set_names(tensor, name, name);
    publish(tensor->graph());
  }
  // Such as a signature's key, which has nothing to do with the tensor's own name.
  for (const NamedTensors* interface : {&graph_->inputs, &graph_->outputs}) {
    const auto entry = std::ranges::find(*interface, tensor, &NamedTensors::value_type::second);
    if (entry != interface->end()) rename_keys(tensor, std::string(entry->first), name);
  }
  graph_->note_edit();
}

}  // namespace regraft
