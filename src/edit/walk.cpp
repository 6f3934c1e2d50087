#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "edit/bodies.h"
#include "edit/calls.h"
#include "regraft/graph.h"
#include "regraft/message.h"

namespace regraft {
namespace {

ir::Node& node_of(const Fetch& item) {
  const Tensor* tensor = std::get_if<Tensor>(&item);
  return tensor ? (*tensor)->producer() : *std::get<Node>(item).operator->();
}

class Walk {
 public:
  Walk(ir::Graph& root, const WalkOptions& options, bool forwards)
      : root_(root), options_(options), forwards_(forwards) {
    for (size_t i = 0; options.within && i < options.within->size(); ++i)
      mark_of((*options.within)[i]).is_within = true;
    for (const Fetch& stop : options.stop_at) {
      Mark& mark = mark_of(stop);
      if (const Tensor* tensor = std::get_if<Tensor>(&stop)) {
        barriers_.insert(*tensor);
      } else {
        mark.stops = true;
      }
    }
  }

  std::vector<Node> from(const std::vector<Fetch>& seeds) {
    for (const Fetch& seed : seeds) {
      home_of(root_, node_of(seed));
      const Tensor* tensor = std::get_if<Tensor>(&seed);
      tensor ? cross(*tensor) : reach(node_of(seed));
    }
    const ir::Nodes first = pending_;
    while (!pending_.empty()) {
      ir::Node& node = *pending_.back();
      pending_.pop_back();
      if (!mark_of(node).stops) pass(node);
    }
    for (ir::Node* seed : first) mark_of(*seed).is_listed = options_.inclusive;
    std::vector<Node> listed;
    list(root_, listed);
    return listed;
  }

 private:
  struct Mark {
    bool is_within = false;
    bool stops = false;
    bool is_listed = false;
    bool is_entered = false;
  };

  Mark& mark_of(const ir::Node& node) {
    std::vector<Mark>& marks = marks_[&node.graph()];
    if (marks.empty()) marks.resize(node.graph().id_limit());
    return marks[node.id()];
  }

  Mark& mark_of(const Fetch& item) {
    home_of(root_, node_of(item));
    return mark_of(node_of(item));
  }

  void pass(const ir::Node& node) {
    for (size_t i = 0; i < (forwards_ ? node.output_count() : node.inputs().size()); ++i) {
      const Tensor edge = forwards_ ? node.output(i) : node.input(i);
      if (edge && !barriers_.contains(edge)) cross(edge);
    }
    if (!options_.control_edges) return;
    for (ir::Node* next : forwards_ ? node.control_users() : node.control_inputs()) reach(*next);
  }

  void cross(Tensor tensor) {
    if (!forwards_) return reach(tensor->producer());
    for (ir::Node* user : tensor->users()) reach(*user);
  }

  void reach(ir::Node& node) {
    ir::Graph& graph = node.graph();
    if (&node == &graph.exit() || (graph.builder && node.role == ir::Role::input)) {
      if (ir::Node* owner = options_.bodies ? owner_of(graph) : nullptr) visit(*owner);
    } else if (visit(node) && options_.bodies && !node.regions.empty() && !mark_of(node).stops) {
      enter(node);
    }
  }

  /// Returns whether the node may be visited.
  bool visit(ir::Node& node) {
    Mark& mark = mark_of(node);
    if (options_.within && !mark.is_within) return false;
    if (!std::exchange(mark.is_listed, true)) pending_.push_back(&node);
    return true;
  }

  /// As every output of a node follows from all its inputs, so does all of a body.
  void enter(ir::Node& owner) {
    if (std::exchange(mark_of(owner).is_entered, true)) return;
    for (const ir::Graph* draft : drafts_of(owner)) {
      for (const Tensor end : forwards_ ? draft->parameters() : draft->results()) {
        if (end && !barriers_.contains(end)) cross(end);
      }
      if (forwards_ || !options_.control_edges) continue;
      for (ir::Node* effect : draft->exit().control_inputs()) reach(*effect);
    }
  }

  void list(const ir::Graph& graph, std::vector<Node>& listed) {
    for (ir::Node* node : graph.nodes()) {
      if (mark_of(*node).is_listed) listed.emplace_back(node);
      if (marks_.size() == 1 || !has_drafts(*node)) continue;
      for (const ir::Graph* draft : drafts_of(*node)) list(*draft, listed);
    }
  }

  ir::Graph& root_;
  const WalkOptions& options_;
  bool forwards_;
  /// By node id.
  std::unordered_map<const ir::Graph*, std::vector<Mark>> marks_;
  std::unordered_set<Tensor> barriers_;
  ir::Nodes pending_;
};

std::vector<Node> walk(const std::vector<Fetch>& seeds, const WalkOptions& options, bool forwards) {
  if (seeds.empty()) return {};
  ir::Graph& root = node_of(seeds[0]).graph().root();
  // The nodes of a call that is opened now would not be among those `within`.
  if (options.bodies && !options.within) {
    ir::Nodes ends;
    for (const Fetch& seed : seeds) {
      if (!forwards && &home_of(root, node_of(seed)) == &root) ends.push_back(&node_of(seed));
    }
    open_calls(root, {}, ends);
  }
  return Walk(root, options, forwards).from(seeds);
}

}  // namespace

std::vector<Node> forward_walk(const std::vector<Fetch>& seeds, const WalkOptions& options) {
  return walk(seeds, options, true);
}

std::vector<Node> backward_walk(const std::vector<Fetch>& seeds, const WalkOptions& options) {
  return walk(seeds, options, false);
}

}  // namespace regraft
