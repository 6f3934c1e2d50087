#include "edit/calls.h"

#include <algorithm>

#include "base/limits.h"
#include "edit/kinds.h"
#include "edit/transaction.h"
#include "ir/calls.h"
#include "ir/lookup.h"
#include "ir/order.h"
#include "regraft/graph.h"

namespace regraft {
namespace {

bool can_open(const ir::Node& node) {
  return kind_of(node) == NodeKind::call && node.inputs().size() <= node.region().parameters().size() &&
         node.output_count() <= node.region().results().size();
}

/// TensorFlow makes the end of a function wait for every read of a variable, which would pin those in any edit. The
/// results wait for most of them anyway.
void drop_needless_waits(ir::Graph& body) {
  const ir::Nodes nodes = body.nodes();
  if (std::ranges::any_of(nodes, [](const ir::Node* node) { return kind_of(*node) == NodeKind::switch_branch; }))
    return;
  std::vector<bool> is_read(body.id_limit());
  for (ir::Nodes pending{&body.exit()}; !pending.empty();) {
    const ir::Node& node = *pending.back();
    pending.pop_back();
    for (const Tensor input : node.inputs()) {
      if (!input || is_read[input->producer().id()]) continue;
      is_read[input->producer().id()] = true;
      pending.push_back(&input->producer());
    }
  }
  const auto is_last = [&](const ir::Node* node) {
    const auto is_exit = [&](const ir::Node* after) { return after == &body.exit(); };
    return std::ranges::all_of(successors(*node), is_exit) && !changes_state(*node);
  };
  const auto only_groups = [&](const ir::Node* node) {
    return node->inputs().empty() && node->output_count() == 0 && node->regions.empty() &&
           std::ranges::all_of(node->control_users(), is_last);
  };
  ir::Nodes ends{&body.exit()};
  std::ranges::copy_if(nodes, std::back_inserter(ends),
                       [&](const ir::Node* x) { return is_last(x) || only_groups(x); });
  for (ir::Node* end : ends) {
    for (ir::Node* before : ir::Nodes(end->control_inputs())) {
      if (is_read[before->id()] && !changes_state(*before)) end->erase_control_input(*before);
    }
  }
  for (ir::Node* end : ends) {
    if (end != &body.exit() && only_groups(end) && end->control_inputs().empty()) remove_nodes(body, {end});
  }
}

/// A call around a loop may be a whole layer, which can be closed again by itself.
bool holds_control_flow(const ir::Node& call) {
  return std::ranges::any_of(call.region().nodes(), [](const ir::Node* node) { return has_bodies(*node); });
}

std::shared_ptr<ir::Graph> flattened(const ir::Graph& region) {
  auto body = std::make_shared<ir::Graph>();
  ir::copy_body(region, *body, region.parameters().size());
  drop_needless_waits(*body);
  for (ir::Node* node : body->nodes()) {
    if (!can_open(*node) || holds_control_flow(*node)) continue;
    ir::open_with(*node, flattened(node->region()), Tensors(node->inputs()));
    ir::dissolve(*node);
    check_node_count(static_cast<int64_t>(body->id_limit()));
  }
  ir::remove_dead_nodes(*body);
  return body;
}

/// Returns the calls that it has opened, among them those that came to light.
ir::Nodes open_among(ir::Nodes pending, const NodeTest& test) {
  ir::Nodes opened;
  for (size_t next = 0; next < pending.size(); ++next) {
    ir::Node& node = *pending[next];
    if (!can_open(node) || (test && !test(node))) continue;
    const size_t first_new = node.graph().id_limit();
    ir::open_with(node, flattened(node.region()), Tensors(node.inputs()));
    opened.push_back(&node);
    std::ranges::copy(node.graph().nodes(first_new), std::back_inserter(pending));
  }
  return opened;
}

}  // namespace

bool holds_inside(const ir::Node& node, const NodeTest& test) {
  std::unordered_set<const ir::Graph*> seen;
  for (std::vector<const ir::Node*> pending{&node}; !pending.empty();) {
    const ir::Node& outer = *pending.back();
    pending.pop_back();
    for (const ir::Region& region : outer.regions) {
      for (const ir::Node* inner : seen.insert(region.graph.get()).second ? region.graph->nodes() : ir::Nodes()) {
        if (test(*inner)) return true;
        if (!inner->regions.empty()) pending.push_back(inner);
      }
    }
  }
  return false;
}

void open_calls(ir::Graph& graph, const NodeTest& test, const ir::Nodes& roots) {
  ir::Nodes calls = graph.nodes();
  std::erase_if(calls, [](const ir::Node* node) { return node->regions.size() != 1 || !can_open(*node); });
  if (calls.empty()) return;
  if (!graph.outputs.empty()) {
    ir::Nodes ends = roots;
    for (const auto& [name, output] : graph.outputs) ends.push_back(&output->producer());
    const ir::Nodes behind = ir::ancestors(ends);
    const NodeSet needed(behind.begin(), behind.end());
    std::erase_if(calls, [&](const ir::Node* call) { return !needed.contains(call); });
  }
  if (!open_among(std::move(calls), test).empty()) graph.invalidate_facts();
}

int64_t inline_opened_calls(ir::Graph& graph) {
  const auto count_calls = [](const auto& self, const ir::Operation& call) -> int64_t {
    int64_t count = 1;
    for (const ir::Node* inner : call.regions[0].graph->nodes()) {
      if (can_open(*inner) && !holds_control_flow(*inner)) count += self(self, *inner);
    }
    return count;
  };
  int64_t count = 0;
  for (ir::Node* node : graph.nodes()) {
    if (ir::opened_call(*node) && ir::dissolve(*node)) count += count_calls(count_calls, *ir::opened_call(*node));
  }
  if (count > 0) graph.note_edit();
  return count;
}

int64_t inline_all_calls(ir::Graph& graph) {
  open_calls(graph);
  if (!open_among(graph.nodes(), [](const ir::Node& call) { return !changes_state(call); }).empty())
    graph.invalidate_facts();
  return inline_opened_calls(graph);
}

void shed_strings(ir::Graph& snapshot) {
  const auto gives_spare_strings = [](const ir::Node* node) {
    const auto is_spare = [](Tensor x) { return x->declared.dtype == DType::string && x->users().empty(); };
    return (ir::opened_call(*node) || can_open(*node)) && std::ranges::any_of(node->outputs(), is_spare);
  };
  if (std::ranges::none_of(snapshot.nodes(), gives_spare_strings)) return;
  open_among(snapshot.nodes(), {});
  inline_opened_calls(snapshot);
  ir::remove_dead_nodes(snapshot);
}

std::shared_ptr<ir::Graph> copy_for_saving(const ir::Graph& graph, SaveOptions& options) {
  const auto has_strings = [](const NamedTensors& outputs) {
    return std::ranges::any_of(outputs, [](const auto& each) { return each.second->declared.dtype == DType::string; });
  };
  const bool sheds_strings = options.outputs && has_strings(graph.outputs) && !has_strings(*options.outputs);
  const ir::Nodes nodes = graph.nodes();
  if (!sheds_strings && std::ranges::none_of(nodes, [](const ir::Node* node) { return ir::opened_call(*node); }))
    return nullptr;
  auto copy = std::make_shared<ir::Graph>(graph.evaluator());
  ir::TensorMap mapping;
  const ir::Nodes copies = ir::transplant(nodes, *copy, mapping);
  for (size_t i = 0; i < nodes.size(); ++i) copies[i]->cell = nodes[i]->cell;
  copy->inputs = graph.inputs;
  copy->outputs = graph.outputs;
  std::vector<NamedTensors*> lists{&copy->inputs, &copy->outputs};
  for (auto* chosen : {&options.inputs, &options.outputs}) {
    if (*chosen) lists.push_back(&**chosen);
  }
  std::unordered_set<Tensor> wanted;
  ir::Nodes ends;
  for (NamedTensors* list : lists) {
    for (auto& [name, tensor] : *list) {
      ir::check_member(graph, tensor);
      wanted.insert(tensor = mapping.at(tensor));
      ends.push_back(&tensor->producer());
    }
  }
  const ir::Nodes behind = ir::ancestors(ends);
  const NodeSet needed(behind.begin(), behind.end());
  if (sheds_strings) open_among(behind, {});
  if (!options.scope && !sheds_strings)
    ir::close_calls(*copy, wanted, copy->outputs.empty() && !options.outputs ? nullptr : &needed);

  // A call sees to it that the graph's outputs wait for its effects, and so those of the options pass for such.
  const size_t own_outputs = copy->outputs.size();
  for (size_t k = 2; k < lists.size(); ++k) std::ranges::copy(*lists[k], std::back_inserter(copy->outputs));
  for (ir::Node* node : copy->nodes()) {
    if (ir::opened_call(*node)) ir::dissolve(*node);
  }
  for (size_t k = 2, next = own_outputs; k < lists.size(); ++k) {
    for (auto& entry : *lists[k]) entry = copy->outputs[next++];
  }
  copy->outputs.resize(own_outputs);
  copy->invalidate_facts();
  return copy;
}

void inline_region(ir::Node& node, const ir::Graph& region) {
  ir::open_with(node, flattened(region), {node.inputs().end() - std::ssize(region.parameters()), node.inputs().end()});
  ir::dissolve(node);
}

int64_t Graph::inline_calls() {
  check_editable(*graph_);
  return inline_all_calls(*graph_);
}

}  // namespace regraft
