#pragma once

#include <string>
#include <unordered_map>

#include "ir/graph.h"

// A graph's variables and inputs, under the names that its users know.
namespace regraft {

/// A variable's own name, where it has one besides its tensor's.
class StoredNames {
 public:
  explicit StoredNames(const ir::Graph& graph);
  const std::string& operator[](Tensor stored) const;

 private:
  std::unordered_map<Tensor, std::string> aliases_;
};

/// The weights and the state, in the graph's order.
ir::NamedTensors variables_of(const ir::Graph& graph);

/// The inputs that the nodes need, in the graph's order and under the names of its interface.
ir::NamedTensors inputs_needed_by(const ir::Graph& graph, const ir::Nodes& roots);

}  // namespace regraft
