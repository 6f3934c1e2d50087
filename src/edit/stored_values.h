#pragma once

#include <functional>
#include <unordered_map>

#include "ir/copy.h"

namespace regraft {

/// Finds the tensors of a graph that follow from its stored ones alone and are worth storing, and computes them.
///
/// Weights are folded only where they go altogether, so that those which stay keep their meaning, and their gradients.
class StoredValues {
 public:
  /// `nodes` are in order, and `values` has the core value of each tensor that may be replaced. A tensor that
  /// `is_wanted` must stay for its own sake.
  StoredValues(const ir::Nodes& nodes, const ir::TensorMap& values, const std::function<bool(Tensor)>& is_wanted);

  /// Null unless the tensor is one of those.
  Array value_of(Tensor tensor);
  /// What a leaf in its place is to be.
  ir::Role role_of(Tensor tensor) const { return roles_.at(tensor); }

 private:
  ir::Role classify(Tensor value);
  bool is_worth_storing(Tensor tensor) const;
  void keep_shared_weights(const ir::Nodes& nodes, const std::function<bool(Tensor)>& is_wanted);
  Array evaluate(Tensor value);

  const ir::TensorMap& values_;
  /// The most that a tensor of the graph, or a core value, follows from.
  std::unordered_map<Tensor, ir::Role> roles_;
  std::unordered_map<Tensor, ir::Role> core_roles_;
  std::unordered_map<Tensor, Array> arrays_;
};

}  // namespace regraft
