// A picture of a graph in Graphviz's DOT language, with each deep scope folded into one box.
#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "edit/drafts.h"
#include "ir/lookup.h"
#include "regraft/graph.h"
#include "regraft/message.h"

namespace regraft {
namespace {

/// As many as a screen shows legibly.
constexpr size_t kMostBoxes = 80;
constexpr size_t kLongestLine = 80;

/// One line of a label. Graphviz gives a meaning to backslashes and to HTML's entities.
std::string escape(std::string_view line) {
  const std::string cut =
      line.size() > kLongestLine ? "..." + std::string(line.substr(line.size() - kLongestLine)) : std::string(line);
  std::string label;
  for (const char letter : escaped(cut)) {
    if (letter == '"' || letter == '\\') label += '\\';
    label += letter;
    if (letter == '&') label += "amp;";
  }
  return label;
}

/// The first `depth` parts of the name with their slashes, or nothing if it has no more than that.
std::string_view scope_of(const ir::Node& node, int depth) {
  if (node.role == ir::Role::input) return {};
  size_t end = 0;
  for (int part = 0; part < depth && end != std::string::npos; ++part) end = node.name().find('/', end + 1);
  return end == std::string::npos ? std::string_view() : std::string_view{node.name()}.substr(0, end + 1);
}

/// The nodes of each box, in the graph's order.
std::vector<ir::Nodes> fold(const ir::Nodes& nodes, int depth) {
  std::vector<ir::Nodes> boxes;
  std::unordered_map<std::string_view, size_t> box_of_scope;
  for (ir::Node* node : nodes) {
    const std::string_view scope = scope_of(*node, depth);
    const size_t box = scope.empty() ? boxes.size() : box_of_scope.emplace(scope, boxes.size()).first->second;
    (box == boxes.size() ? boxes.emplace_back() : boxes[box]).push_back(node);
  }
  return boxes;
}

int default_depth(const ir::Nodes& nodes) {
  constexpr int kDeepest = 32;
  int depth = 1;
  while (depth < kDeepest && fold(nodes, depth + 1).size() <= kMostBoxes) ++depth;
  return depth;
}

class DotWriter {
 public:
  DotWriter(const ir::Graph& graph, const DotOptions& options) : graph_(graph) {
    for (const Node chosen : options.highlight) {
      // A loop or a branch is drawn as one node.
      const ir::Node* node = chosen.operator->();
      while (owner_of(node->graph())) node = owner_of(node->graph());
      ir::check_member(graph, *node);
      highlighted_.insert(node);
    }
    ir::Nodes nodes = graph.nodes();
    std::erase_if(nodes, [&](const ir::Node* node) { return node->cell && !highlighted_.contains(node); });
    depth_ = options.depth ? *options.depth : default_depth(nodes);
    boxes_ = fold(nodes, depth_);
    for (size_t box = 0; box < boxes_.size(); ++box) {
      for (const ir::Node* node : boxes_[box]) box_of_[node] = box;
    }
  }

  std::string draw() const {
    std::string dot =
        "digraph {\n"
        "  node [shape=box, style=\"rounded,filled\", fillcolor=white, fontname=Helvetica, fontsize=10]\n"
        "  edge [fontname=Helvetica, fontsize=8, color=gray40, fontcolor=gray40]\n";
    for (size_t box = 0; box < boxes_.size(); ++box) dot += text("  n{} [{}]\n", box, describe(boxes_[box]));
    for (size_t box = 0; box < boxes_.size(); ++box) dot += draw_edges_into(box);
    for (size_t i = 0; i < graph_.outputs.size(); ++i) {
      const auto& [name, output] = graph_.outputs[i];
      dot += text("  out{} [label=\"{}\", shape=ellipse, fillcolor=lightblue]\n", i, escape(name));
      if (const auto box = box_of_.find(&output->producer()); box != box_of_.end())
        dot += text("  n{} -> out{} [label=\" {}\"]\n", box->second, i, escape(to_string(output->type())));
    }
    return dot + "}\n";
  }

 private:
  std::string describe(const ir::Nodes& box) const {
    const ir::Node& first = *box.front();
    const auto chosen = std::ranges::count_if(box, [&](const ir::Node* node) { return highlighted_.contains(node); });
    const bool is_input = first.role == ir::Role::input;
    std::string look = text("label=\"{}\\n{}\"", escape(first.op), escape(first.name()));
    if (is_input) look = text("label=\"{}\", shape=ellipse", escape(first.name()));
    if (box.size() > 1) {
      const std::string count = chosen > 0 ? text("{} of {}", chosen, box.size()) : std::to_string(box.size());
      look = text("label=\"{}\\n{} nodes\", shape=folder", escape(scope_of(first, depth_)), count);
    }
    if (chosen > 0) return look + (chosen == std::ssize(box) ? ", fillcolor=gold" : ", fillcolor=lemonchiffon");
    return is_input ? look + ", fillcolor=lightblue" : look;
  }

  std::string draw_edges_into(size_t box) const {
    // By the box that they come from. One without tensors is a control edge.
    std::map<size_t, std::unordered_set<Tensor>> edges;
    for (const ir::Node* node : boxes_[box]) {
      for (const Tensor input : node->inputs()) {
        if (input && box_of_.contains(&input->producer())) edges[box_of_.at(&input->producer())].insert(input);
      }
      for (const ir::Node* before : node->control_inputs()) {
        if (box_of_.contains(before)) edges.try_emplace(box_of_.at(before));
      }
    }
    edges.erase(box);
    std::string dot;
    for (const auto& [from, tensors] : edges) {
      std::string look = tensors.empty() ? "style=dashed" : text("label=\" {} tensors\"", tensors.size());
      if (tensors.size() == 1) look = text("label=\" {}\"", escape(to_string((*tensors.begin())->type())));
      dot += text("  n{} -> n{} [{}]\n", from, box, look);
    }
    return dot;
  }

  const ir::Graph& graph_;
  std::unordered_set<const ir::Node*> highlighted_;
  int depth_;
  std::vector<ir::Nodes> boxes_;
  std::unordered_map<const ir::Node*, size_t> box_of_;
};

}  // namespace

std::string Graph::to_dot(const DotOptions& options) const {
  if (options.depth && *options.depth < 1) fail("the depth must be at least 1, got {}", *options.depth);
  return DotWriter(*graph_, options).draw();
}

}  // namespace regraft
