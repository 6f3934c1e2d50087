#include "formats/keras/order.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

namespace regraft::keras {
namespace {

struct Vertex {
  const Member* member;
  int64_t call;
  std::vector<Vertex*> parents = {};
  bool is_visited = false;
  /// The length of the longest way to an output.
  std::optional<int64_t> depth = {};
};

/// Each after its parents.
std::vector<Vertex*> depth_first(Vertex& root) {
  std::vector<Vertex*> finished;
  for (std::vector<std::pair<Vertex*, size_t>> path{{&root, 0}}; !path.empty();) {
    Vertex* vertex = path.back().first;
    if (const size_t next = path.back().second++; next == vertex->parents.size()) {
      path.pop_back();
      if (vertex != &root) finished.push_back(vertex);
    } else if (!std::exchange(vertex->parents[next]->is_visited, true)) {
      path.emplace_back(vertex->parents[next], 0);
    }
  }
  return finished;
}

}  // namespace

std::vector<Source> order_of_calls(const Layer& model) {
  std::map<std::pair<std::string, int64_t>, Vertex> vertices;
  for (const Member& member : model.members) {
    for (int64_t i = 0; i < std::ssize(member.calls); ++i) vertices.insert({{member.name, i}, {&member, i}});
  }
  const auto link = [&](Vertex& vertex, const std::vector<Argument>& arguments) {
    for (const Argument& argument : arguments) {
      const auto* source = std::get_if<Source>(&argument.value);
      const auto parent = source ? vertices.find({source->member, source->call}) : vertices.end();
      if (parent != vertices.end()) vertex.parents.push_back(&parent->second);
    }
  };
  for (auto& [key, vertex] : vertices) link(vertex, vertex.member->calls[vertex.call].arguments);
  Vertex outputs{nullptr, 0};
  link(outputs, model.outputs);

  // The deepest call comes first, and of equally deep ones the first to be given a depth. No call of a layer is
  // shallower than a later one.
  std::vector<Vertex*> order;
  const auto deepen = [&](Vertex* vertex, int64_t depth) {
    if (!vertex->depth) order.push_back(vertex);
    vertex->depth = std::max(vertex->depth.value_or(0), depth);
    return *vertex->depth;
  };
  std::map<const Member*, int64_t> depths;
  const std::vector<Vertex*> finished = depth_first(outputs);
  for (auto vertex = finished.rbegin(); vertex != finished.rend(); ++vertex) {
    int64_t& depth = depths[(*vertex)->member];
    depth = deepen(*vertex, depth);
    for (Vertex* parent : (*vertex)->parents) deepen(parent, depth + 1);
  }
  std::ranges::stable_sort(order, std::greater(), &Vertex::depth);
  std::vector<Source> calls;
  calls.reserve(order.size());
  for (const Vertex* vertex : order) calls.push_back({vertex->member->name, vertex->call});
  return calls;
}

}  // namespace regraft::keras
