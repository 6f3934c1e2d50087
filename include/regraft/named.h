#pragma once

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "regraft/graph.h"
#include "regraft/message.h"

#pragma GCC visibility push(default)

// Lists of pairs, such as NamedTensors and Feeds, which stand in for maps because they keep their order.
// regraft.h leaves this out, as its names are so common.
namespace regraft {

template <class Key, class Value>
std::vector<Key> keys_of(const std::vector<std::pair<Key, Value>>& pairs) {
  std::vector<Key> keys(pairs.size());
  std::ranges::transform(pairs, keys.begin(), &std::pair<Key, Value>::first);
  return keys;
}

template <class Key, class Value>
std::vector<Value> values_of(const std::vector<std::pair<Key, Value>>& pairs) {
  std::vector<Value> values(pairs.size());
  std::ranges::transform(pairs, values.begin(), &std::pair<Key, Value>::second);
  return values;
}

/// "'a', 'b'", for messages.
template <class Value>
std::string quote_names(const std::vector<std::pair<std::string, Value>>& named) {
  return quote_all(keys_of(named));
}

/// The name that a tensor has among these inputs or outputs, or else its own.
inline const std::string& name_among(const NamedTensors& interface, Tensor tensor) {
  const auto found = std::ranges::find(interface, tensor, &NamedTensors::value_type::second);
  return found == interface.end() ? tensor.name() : found->first;
}

/// The tensors with these names, each name once.
inline NamedTensors look_up(const Graph& graph, const std::vector<std::string>& names) {
  NamedTensors tensors;
  for (auto name = names.begin(); name != names.end(); ++name) {
    if (std::find(names.begin(), name, *name) == name) tensors.emplace_back(*name, graph[*name]);
  }
  return tensors;
}

inline bool is_fed(Tensor tensor, const Feeds& feeds) {
  return std::ranges::find(feeds, tensor, &Feeds::value_type::first) != feeds.end();
}

}  // namespace regraft

#pragma GCC visibility pop
