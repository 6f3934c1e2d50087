#include "ir/lookup.h"

#include <algorithm>
#include <cctype>
#include <numeric>
#include <utility>

#include "regraft/message.h"

namespace regraft::ir {
namespace {

/// Levenshtein's, blind to case.
size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const unsigned char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      const bool differs = std::tolower(letter) != std::tolower(static_cast<unsigned char>(b[j]));
      diagonal = std::exchange(row[j + 1], std::min({row[j] + 1, row[j + 1] + 1, diagonal + differs}));
    }
  }
  return row.back();
}

}  // namespace

std::string suggest_names(const std::string& name, const std::vector<std::string>& candidates) {
  constexpr size_t kLongestCompared = 256;
  if (name.empty() || name.size() > kLongestCompared) return "";
  const size_t allowed = name.size() / 4 + 1 + (name.size() > 3);
  std::vector<std::pair<size_t, std::string>> near;
  for (const std::string& candidate : candidates) {
    // A forgotten or a superfluous scope is the commonest slip.
    const bool but_for_scope = candidate.ends_with("/" + name) || name.ends_with("/" + candidate);
    const bool alike_in_length = candidate.size() <= name.size() + allowed && name.size() <= candidate.size() + allowed;
    const size_t distance = but_for_scope ? 1 : alike_in_length ? edit_distance(name, candidate) : allowed + 1;
    const bool is_part = name.size() > 2 && candidate.find(name) != std::string::npos;
    if (distance <= allowed || is_part) near.emplace_back(std::min(distance, allowed + 1), candidate);
  }
  std::ranges::sort(near);
  std::vector<std::string> best;
  for (size_t i = 0; i < near.size() && i < 3; ++i) best.push_back(near[i].second);
  return best.empty() ? "" : "; did you mean " + quote_all(best) + "?";
}

Tensor tensor_named(const Graph& graph, const std::string& name) {
  if (const Tensor found = graph.find_tensor(name)) return found;
  if (graph.find_node(name)) fail(Error::Kind::not_found, "{} is a node that has no output", quote(name));
  std::vector<std::string> names;
  for (const auto& [known, tensor] : graph.tensors_by_name()) names.push_back(known);
  fail(Error::Kind::not_found, "the graph has no tensor named {}{}", quote(name), suggest_names(name, names));
}

Node& node_named(const Graph& graph, const std::string& name) {
  if (Node* found = graph.find_node(name)) return *found;
  if (const Tensor tensor = graph.find_tensor(name)) {
    fail(Error::Kind::not_found, "{} is a tensor; the node that makes it is {}", quote(name),
         quote(tensor->producer().name()));
  }
  std::vector<std::string> names;
  for (const Node* node : graph.nodes()) names.push_back(node->name());
  fail(Error::Kind::not_found, "the graph has no node named {}{}", quote(name), suggest_names(name, names));
}

void check_member(const Graph& graph, const Node& node) {
  if (node.removed()) {
    fail("{} has been removed from its graph; if an edit put another in its place, look the name up again",
         node.describe());
  }
  if (&node.graph() == &graph) return;
  if (&node.graph().root() == &graph) {
    fail("{} is inside a loop or a branch; return its value from there to use it outside", node.describe());
  }
  fail("{} belongs to another graph; if that was grafted into this one, look the name up in the graft",
       node.describe());
}

void check_member(const Graph& graph, Tensor tensor) { check_member(graph, tensor->producer()); }

const Type& expected_type(Tensor tensor) {
  return tensor->producer().role == Role::input ? tensor->declared : tensor->type();
}

}  // namespace regraft::ir
