#include <unordered_set>

#include "ir/lookup.h"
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
  Walk(const ir::Graph& graph, const WalkOptions& options, bool forwards)
      : graph_(graph),
        forwards_(forwards),
        control_edges_(options.control_edges),
        allowed_(graph.id_limit(), !options.within),
        stops_(graph.id_limit()),
        listed_(graph.id_limit()) {
    for (size_t i = 0; options.within && i < options.within->size(); ++i) allowed_[id_of((*options.within)[i])] = true;
    allowed_[graph.exit().id()] = false;
    for (const Fetch& stop : options.stop_at) {
      const int id = id_of(stop);
      if (const Tensor* tensor = std::get_if<Tensor>(&stop)) {
        barriers_.insert(*tensor);
      } else {
        stops_[id] = true;
      }
    }
  }

  std::vector<Node> from(const std::vector<Fetch>& seeds, bool inclusive) {
    for (const Fetch& seed : seeds) {
      ir::check_member(graph_, node_of(seed));
      const Tensor* tensor = std::get_if<Tensor>(&seed);
      tensor ? cross(*tensor) : reach(node_of(seed));
    }
    const ir::Nodes first = pending_;
    while (!pending_.empty()) {
      const ir::Node& node = *pending_.back();
      pending_.pop_back();
      if (stops_[node.id()]) continue;
      for (size_t i = 0; i < (forwards_ ? node.output_count() : node.inputs().size()); ++i) {
        const Tensor edge = forwards_ ? node.output(i) : node.input(i);
        if (edge && !barriers_.contains(edge)) cross(edge);
      }
      if (!control_edges_) continue;
      for (ir::Node* next : forwards_ ? node.control_users() : node.control_inputs()) reach(*next);
    }
    for (ir::Node* seed : first) listed_[seed->id()] = inclusive ? seed : nullptr;
    std::erase(listed_, nullptr);
    return {listed_.begin(), listed_.end()};
  }

 private:
  int id_of(const Fetch& item) const {
    ir::check_member(graph_, node_of(item));
    return node_of(item).id();
  }

  void cross(Tensor tensor) {
    if (!forwards_) return reach(tensor->producer());
    for (ir::Node* user : tensor->users()) reach(*user);
  }

  void reach(ir::Node& node) {
    if (!allowed_[node.id()] || listed_[node.id()]) return;
    listed_[node.id()] = &node;
    pending_.push_back(&node);
  }

  const ir::Graph& graph_;
  bool forwards_;
  bool control_edges_;
  // By node id.
  std::vector<bool> allowed_;
  std::vector<bool> stops_;
  ir::Nodes listed_;
  std::unordered_set<Tensor> barriers_;
  ir::Nodes pending_;
};

std::vector<Node> walk(const std::vector<Fetch>& seeds, const WalkOptions& options, bool forwards) {
  if (seeds.empty()) return {};
  return Walk(node_of(seeds[0]).graph(), options, forwards).from(seeds, options.inclusive);
}

}  // namespace

std::vector<Node> forward_walk(const std::vector<Fetch>& seeds, const WalkOptions& options) {
  return walk(seeds, options, true);
}

std::vector<Node> backward_walk(const std::vector<Fetch>& seeds, const WalkOptions& options) {
  return walk(seeds, options, false);
}

}  // namespace regraft
