// The changes to one resource follow each other in some order that the edges allow. Any other node sees the last change
// among those that it waits for, or else the contents that the run started with.
#include <algorithm>
#include <map>
#include <unordered_map>

#include "formats/tf/flow/outline.h"
#include "formats/tf/flow/passes.h"
#include "formats/tf/lower/updates.h"
#include "formats/tf/nodes.h"
#include "ir/order.h"
#include "ops/state.h"

namespace regraft::tf {
namespace {

/// A variable, an array or a stack, by its number in Resources.
using Resource = size_t;

/// A resource's contents after the `version`th change in a graph.
struct Contents {
  Tensor value;
  size_t version = 0;
};

using State = std::map<Resource, Contents>;

struct Handle {
  Resource resource;
  /// The version of the contents that the tensor has.
  size_t version = 0;
};

using Handles = std::vector<std::optional<Resource>>;

class Resources {
 public:
  /// The resource that a node's first output is the handle of, if the node makes one.
  std::optional<Resource> made_by(const ir::Node& node) {
    const bool is_stored = node.role == ir::Role::state || node.role == ir::Role::weight;
    if (!is_stored && !is_variable(node) &&
        !is_op(node, {"TemporaryVariable", "TensorArrayV2", "TensorArrayV3", "Stack", "StackV2"})) {
      return std::nullopt;
    }
    const auto [entry, added] =
        numbers_.emplace(is_stored ? static_cast<const void*>(node.cell.get()) : &node, makers_.size());
    if (added) makers_.push_back(&node);
    return entry->second;
  }

  const ir::Node& maker(Resource resource) const { return *makers_[resource]; }

 private:
  std::unordered_map<const void*, Resource> numbers_;
  std::vector<const ir::Node*> makers_;
};

/// Threads the state through one graph or region.
class Threading {
 public:
  Threading(ir::Graph& graph, Resources& resources, const Handles& parameters)
      : graph_(graph), resources_(resources), seen_(graph.id_limit()) {
    for (size_t i = 0; i < parameters.size(); ++i) {
      if (parameters[i]) handles_[graph.parameters()[i]] = {*parameters[i]};
    }
    for (ir::Node* node : ir::live_nodes(graph)) visit(*node);
  }

  /// The last contents of each resource that the graph changes.
  const State& changed() const { return latest_; }

  std::optional<Resource> resource_of(Tensor tensor) const {
    const auto found = handles_.find(tensor);
    return found == handles_.end() ? std::nullopt : std::optional(found->second.resource);
  }

  Tensor last_contents(Resource resource, Tensor unchanged) const {
    return latest_.contains(resource) ? latest_.at(resource).value : unchanged;
  }

 private:
  void visit(ir::Node& node) {
    for (const ir::Node* before : predecessors(node)) wait_for(node, seen_[before->id()]);
    if (const std::optional<Resource> made = resources_.made_by(node)) {
      handles_[node.output()] = {*made};
    } else if (is_tf(node)) {
      visit_tf(node);
    } else if (changes_state(node)) {
      // The handles of a graph that was grafted into a region of the user's own do not reach inside.
      for (const ir::Region& region : node.regions) Threading(*region.graph, resources_, {}).refuse_variables();
    }
  }

  void visit_tf(ir::Node& node) {
    std::vector<std::optional<size_t>> copied;
    if (std::ranges::any_of(node.inputs(), [&](Tensor input) { return handles_.contains(input); })) {
      for (size_t i = 0; i < node.output_count(); ++i) copied.push_back(forwarded_input(node, i));
    }
    if (const auto& seen = seen_[node.id()]) read(node, *seen);

    State changes;
    if (updated_inputs(node) > 0) {
      changes = add_outputs_for_updates(node);
    } else if (!node.regions.empty() && changes_state(node)) {
      changes = thread_regions(node, copied);
    }
    for (size_t i = 0; i < copied.size(); ++i) {
      const auto input = copied[i] && node.dialect ? handles_.find(node.input(*copied[i])) : handles_.end();
      if (input != handles_.end()) handles_.emplace(node.output(i), Handle(input->second));
    }
    if (changes.empty()) return;
    for (auto& [resource, contents] : changes) {
      contents.version = ++versions_;
      handles_[contents.value] = {resource, contents.version};
      latest_[resource] = contents;
    }
    wait_for(node, std::make_shared<const State>(std::move(changes)));
  }

  void wait_for(const ir::Node& node, const std::shared_ptr<const State>& more) {
    std::shared_ptr<const State>& seen = seen_[node.id()];
    if (!more || more == seen) return;
    if (!seen || covers(*more, *seen)) {
      seen = more;
    } else if (!covers(*seen, *more)) {
      State both = *seen;
      for (const auto& [resource, contents] : *more) {
        if (contents.version > both[resource].version) both[resource] = contents;
      }
      seen = std::make_shared<const State>(std::move(both));
    }
  }

  static bool covers(const State& a, const State& b) {
    return std::ranges::all_of(b, [&](const auto& entry) {
      const auto found = a.find(entry.first);
      return found != a.end() && found->second.version >= entry.second.version;
    });
  }

  /// Gives the node the contents in `state` for each handle of which it has older ones.
  void read(ir::Node& node, const State& state) {
    for (size_t i = 0; i < node.inputs().size(); ++i) {
      const auto handle = handles_.find(node.input(i));
      const auto contents = handle == handles_.end() ? state.end() : state.find(handle->second.resource);
      if (contents == state.end() || contents->second.version <= handle->second.version) continue;
      node.add_control_input(node.input(i)->producer());
      node.set_input(i, read_through(node.input(i), contents->second));
    }
  }

  /// Newer contents in the place of a handle. Gradients follow the file's edges, so that of a variable's contents goes
  /// to this handle, and not to the one that the change was made through.
  Tensor read_through(Tensor handle, const Contents& contents) {
    const Resource resource = handles_.at(handle).resource;
    const ir::Node& maker = resources_.maker(resource);
    if (!maker.cell || !is_inexact(maker.cell->read().dtype())) return contents.value;
    const ir::Operation overwrite{.op = std::string(overwrite_op.name), .def = &overwrite_op};
    ir::Node& node = graph_.add(overwrite, {handle, contents.value}, 1);
    node.origin = std::make_shared<const std::string>(maker.describe());
    node.position = contents.value->producer().position;
    node.output()->declared = handle->declared;
    handles_[node.output()] = {resource, contents.version};
    return node.output();
  }

  /// A change builds on the one before it, even if no edge orders them.
  void read_latest(ir::Node& node, const State& changes) {
    State latest;
    for (const auto& change : changes) {
      if (latest_.contains(change.first)) latest.insert(*latest_.find(change.first));
    }
    read(node, latest);
  }

  State add_outputs_for_updates(ir::Node& node) {
    State changes;
    const bool gives_reference = node.output_count() > 0 && !find_lowering(node.op)->outputs;
    for (size_t i = 0; i < updated_inputs(node); ++i) {
      const std::optional<Resource> resource = resource_of(node.input(i));
      if (!resource) {
        make_fail(node, text("its input {} is fed, frozen or computed, so it cannot be changed", i));
        return {};
      }
      const Tensor contents = changes[*resource].value = node.add_output();
      contents->declared = resources_.maker(*resource).output()->declared;
      // An op on a reference gives the reference back.
      if (i == 0 && gives_reference && assigns_variable(node)) handles_[node.output()] = {*resource, versions_ + 1};
    }
    read_latest(node, changes);
    return changes;
  }

  State thread_regions(ir::Node& node, const std::vector<std::optional<size_t>>& copied) {
    const size_t first = is_choice(node) ? 1 : 0;
    if (!fits_its_regions(node, first)) {
      make_fail(node, "its functions change variables, and do not match its inputs and outputs");
      return {};
    }
    // A loop variable that changes is only the value of the handle that it started from.
    Handles parameters;
    for (size_t i = first; i < node.inputs().size(); ++i) {
      const bool is_handle = !is_while(node) || (i < copied.size() && copied[i]);
      parameters.push_back(is_handle ? resource_of(node.input(i)) : std::nullopt);
    }
    std::vector<Threading> regions;
    for (const ir::Region& region : node.regions) regions.emplace_back(*region.graph, resources_, parameters);

    if (!is_while(node)) pass_out_new_handles(node, regions, parameters);
    State changes;
    for (size_t i = 0; i < parameters.size(); ++i) {
      const auto changes_it = [&](const Threading& region) { return region.changed().contains(*parameters[i]); };
      if (!parameters[i] || std::ranges::none_of(regions, changes_it)) continue;
      if (is_while(node)) {
        for (size_t k = 0; k < regions.size(); ++k) regions[k].carry(i, node.regions[k].name == "cond");
        changes[*parameters[i]].value = node.output(i);
      } else if (!changes.contains(*parameters[i])) {
        for (Threading& region : regions) region.graph_.exit().add_input(region.last_contents_of(i));
        changes[*parameters[i]].value = node.add_output();
      }
    }
    read_latest(node, changes);
    return changes;
  }

  static bool fits_its_regions(const ir::Node& node, size_t first) {
    if (is_while(node) ? node.inputs().size() != node.output_count() : !is_choice(node) && !is_call(node)) return false;
    return std::ranges::all_of(node.regions, [&](const ir::Region& region) {
      const size_t results = region.graph->results().size();
      const bool is_head = is_while(node) && region.name == "cond";
      return region.graph->parameters().size() + first == node.inputs().size() &&
             (is_head ? results == 1 || results == node.output_count() + 1 : results == node.output_count());
    });
  }

  /// An array that is made inside a branch may be used by a later If on the same predicate.
  void pass_out_new_handles(const ir::Node& node, const std::vector<Threading>& regions, const Handles& parameters) {
    for (const Threading& region : regions) {
      for (size_t i = 0; i < node.output_count(); ++i) {
        const Tensor result = region.graph_.results()[i];
        const std::optional<Resource> resource = region.resource_of(result);
        if (!resource || std::ranges::count(parameters, resource) > 0) continue;
        region.graph_.exit().set_input(i, region.last_contents(*resource, result));
        handles_[node.output(i)] = {*resource};
      }
    }
  }

  Tensor last_contents_of(size_t parameter) {
    const Tensor handle = graph_.parameters()[parameter];
    const auto last = latest_.find(handles_.at(handle).resource);
    return last == latest_.end() ? handle : read_through(handle, last->second);
  }

  /// Makes a part of a loop pass on the last contents of the resource in a loop variable.
  void carry(size_t variable, bool is_head) {
    if (is_head && graph_.results().size() == 1) {
      for (const Tensor parameter : graph_.parameters()) graph_.exit().add_input(parameter);
    }
    const size_t result = variable + (is_head ? 1 : 0);
    graph_.exit().add_control_input(graph_.results()[result]->producer());
    graph_.exit().set_input(result, last_contents_of(variable));
  }

  void refuse_variables() const {
    for (const auto& [resource, contents] : latest_) {
      if (!resources_.maker(resource).cell) continue;
      make_fail(contents.value->producer(), "a variable cannot be assigned inside while_loop, cond or scan");
    }
  }

  ir::Graph& graph_;
  Resources& resources_;
  std::unordered_map<Tensor, Handle> handles_;
  /// For each node, the last changes among those that it waits for or makes. Most share theirs with an input.
  std::vector<std::shared_ptr<const State>> seen_;
  State latest_;
  size_t versions_ = 0;
};

}  // namespace

void thread_state(ir::Graph& snapshot) {
  if (std::ranges::none_of(snapshot.nodes(), [](const ir::Node* node) { return changes_state(*node); })) return;
  Resources resources;
  const Threading threading(snapshot, resources, {});
  for (const auto& [resource, contents] : threading.changed()) {
    const ir::Node& variable = resources.maker(resource);
    if (!variable.cell) continue;
    const ir::Operation store{.op = std::string(ops::assign_op.name), .def = &ops::assign_op};
    ir::Node& assignment = snapshot.add(store, {variable.output(), contents.value}, 0);
    assignment.origin = std::make_shared<const std::string>(contents.value->producer().describe());
    snapshot.exit().add_control_input(assignment);
  }
}

}  // namespace regraft::tf
