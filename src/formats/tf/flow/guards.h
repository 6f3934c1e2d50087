#pragma once

#include <compare>
#include <unordered_map>
#include <vector>

#include "ir/graph.h"

namespace regraft::tf {

/// What Switches choose by: a predicate, or with more than two sides an index.
struct Selector {
  Tensor value;
  /// The first Switch on it.
  const ir::Node* first_switch;
};

/// That a selector chooses one side. Selectors are numbered so that one computed inside a branch comes after that
/// branch's own.
struct Condition {
  size_t selector;
  size_t side;
  auto operator<=>(const Condition&) const = default;
};

/// All that must hold for a tensor not to be dead, outermost first.
using Guard = std::vector<Condition>;

/// Under which conditions each node of a graph without frames is run.
class Guards {
 public:
  explicit Guards(ir::Graph& graph);

  const Selector& selector(size_t number) const { return selectors_[number]; }
  Guard of(Tensor tensor) const;

  /// The branch in which a node has to be computed. Constants and copies, which do no harm when they are dead, are
  /// kept as far outside as their inputs allow.
  const Guard& place(const ir::Node& node) const { return places_[node.id()]; }

  /// How a Merge chooses.
  struct Join {
    size_t selector;
    /// The side of each input.
    std::vector<size_t> sides;
  };
  /// Null unless the node is a Merge of several inputs.
  const Join* join(const ir::Node& node) const;

 private:
  void add(ir::Node& node);
  Guard add_merge(const ir::Node& merge);

  std::vector<Selector> selectors_;
  std::unordered_map<Tensor, size_t> selector_numbers_;
  std::unordered_map<const ir::Node*, size_t> selector_of_switch_;
  std::unordered_map<const ir::Node*, Join> joins_;
  std::vector<Guard> guards_;
  std::vector<Guard> places_;
};

}  // namespace regraft::tf
