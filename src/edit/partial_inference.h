#pragma once

#include "ir/copy.h"

namespace regraft {

/// Infers the types of some nodes alone, from the facts of what they read, so that a small edit of a large graph costs
/// little. It lowers a copy of them, and changes nothing until `adopt`.
class PartialInference {
 public:
  explicit PartialInference(const ir::Nodes& nodes);

  const Facts& facts_of(Tensor output) const { return twins_.at(output)->facts(); }
  /// False if a node failed, or if a stand-in could not carry all that is known of an operand.
  bool is_complete() const;
  /// Gives the nodes' outputs what was found.
  void adopt() const;

 private:
  void add_operand(Tensor operand);

  Tensors outputs_;
  ir::Graph scratch_;
  ir::TensorMap twins_;
  bool has_lost_facts_ = false;
};

/// A value of a lowered graph of which only these facts are known. Null if they lack its dtype.
Tensor stand_in(ir::Graph& lowered, const Facts& facts);

/// Gives types to nodes that were just copied into a user's graph, and that no others read yet.
void infer_added(const ir::Nodes& nodes);

}  // namespace regraft
