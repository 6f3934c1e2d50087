#include "formats/onnx/body.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "base/limits.h"
#include "regraft/message.h"

namespace regraft::onnx {
namespace {

/// A graph that is passed to a function is read in the callee's scope, where it could refer to itself.
Names captures_at_depth(const AttributeProtos& attributes, const AttributeProtos& arguments, int depth);

/// A node's inputs, then its captures.
Names names_read_by(const proto::NodeProto& node, const AttributeProtos& arguments, int depth) {
  Names names(node.input().begin(), node.input().end());
  const Names captures = captures_at_depth(attributes_of(node, arguments), arguments, depth);
  names.insert(names.end(), captures.begin(), captures.end());
  return names;
}

std::unordered_set<std::string_view> names_defined_in(const proto::GraphProto& graph) {
  std::unordered_set<std::string_view> names;
  for (const auto& input : graph.input()) names.insert(input.name());
  for (const auto& tensor : graph.initializer()) names.insert(tensor.name());
  for (const auto& tensor : graph.sparse_initializer()) names.insert(tensor.values().name());
  for (const auto& node : graph.node()) names.insert(node.output().begin(), node.output().end());
  return names;
}

Names captures_at_depth(const proto::GraphProto& graph, const AttributeProtos& arguments, int depth) {
  check_nesting(depth + 1, "subgraphs");
  Names captures;
  std::unordered_set<std::string_view> seen = names_defined_in(graph);
  const auto note = [&](std::string_view name) {
    if (!name.empty() && seen.insert(name).second) captures.push_back(name);
  };
  for (const auto& node : graph.node()) std::ranges::for_each(names_read_by(node, arguments, depth + 1), note);
  for (const auto& output : graph.output()) note(output.name());
  return captures;
}

Names captures_at_depth(const AttributeProtos& attributes, const AttributeProtos& arguments, int depth) {
  Names captures;
  std::unordered_set<std::string_view> seen;
  for (const auto& [attribute, graph] : subgraphs_of(attributes)) {
    for (const std::string_view name : captures_at_depth(*graph, arguments, depth)) {
      if (seen.insert(name).second) captures.push_back(name);
    }
  }
  return captures;
}

}  // namespace

AttributeProtos attributes_of(const proto::NodeProto& node, const AttributeProtos& arguments) {
  AttributeProtos attributes;
  for (const proto::AttributeProto& attribute : node.attribute()) {
    const proto::AttributeProto* value = &attribute;
    if (!attribute.ref_attr_name().empty()) {
      const auto argument = arguments.find(attribute.ref_attr_name());
      if (argument == arguments.end()) continue;
      value = argument->second;
    }
    if (!attributes.emplace(attribute.name(), value).second) {
      fail("{} has the attribute {} twice", describe(node), quote(attribute.name()));
    }
  }
  return attributes;
}

std::vector<std::pair<std::string_view, const proto::GraphProto*>> subgraphs_of(const AttributeProtos& attributes) {
  std::vector<std::pair<std::string_view, const proto::GraphProto*>> graphs;
  for (const auto& [name, attribute] : attributes) {
    if (attribute->has_g()) graphs.emplace_back(name, &attribute->g());
    for (const proto::GraphProto& graph : attribute->graphs()) graphs.emplace_back(name, &graph);
  }
  return graphs;
}

Names captures_of(const AttributeProtos& attributes, const AttributeProtos& arguments) {
  return captures_at_depth(attributes, arguments, 0);
}

Names captures_of(const proto::GraphProto& graph, const AttributeProtos& arguments) {
  return captures_at_depth(graph, arguments, 0);
}

std::vector<const proto::NodeProto*> sorted_nodes(const NodeProtos& nodes, const AttributeProtos& arguments) {
  std::unordered_map<std::string_view, int> producers;
  for (int i = 0; i < nodes.size(); ++i) {
    for (const std::string& name : nodes[i].output()) {
      if (!name.empty()) producers.emplace(name, i);
    }
  }

  // A depth-first search with a stack of its own, since a model can be one long chain.
  enum class State : uint8_t { unseen, open, placed };
  struct Visit {
    int node;
    Names needs;
    size_t next = 0;
  };
  std::vector<State> states(nodes.size());
  std::vector<Visit> stack;
  const auto open = [&](int node) {
    if (states[node] != State::unseen) return;
    states[node] = State::open;
    stack.push_back({node, names_read_by(nodes[node], arguments, 0)});
  };

  std::vector<const proto::NodeProto*> order;
  for (int root = 0; root < nodes.size(); ++root) {
    for (open(root); !stack.empty();) {
      Visit& visit = stack.back();
      if (visit.next == visit.needs.size()) {
        states[visit.node] = State::placed;
        order.push_back(&nodes[visit.node]);
        stack.pop_back();
      } else if (const auto producer = producers.find(visit.needs[visit.next++]); producer != producers.end()) {
        if (states[producer->second] == State::open) {
          fail("the graph has a cycle: {} is computed from itself", quote(producer->first));
        }
        open(producer->second);
      }
    }
  }
  return order;
}

std::string describe(const proto::NodeProto& node) {
  const bool is_named = !node.name().empty() || node.output().empty();
  return text("{} {} ({})", is_named ? "node" : "the node of", quote(is_named ? node.name() : node.output(0)),
              escaped(node.op_type()));
}

}  // namespace regraft::onnx
