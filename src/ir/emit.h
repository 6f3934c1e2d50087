#pragma once

#include <memory>
#include <unordered_map>

#include "ir/graph.h"

// How builders add core nodes. A new node goes to the cursor of its operands' root graph, which is the innermost
// region being built; operands from outside that region are captured on the way.
namespace regraft {

/// Adds a node, infers its types, and evaluates it if it is small and its inputs are known.
/// The result keeps its own identity unless it is an integer or boolean constant in a lowered graph.
Tensor emit(const OpDef& op, const Tensors& inputs, Params params = {});
Tensors emit_many(ir::Graph& graph, const OpDef& op, const Tensors& inputs, Params params = {});

/// Adds a node whose facts the caller has worked out, such as one with regions.
ir::Node& emit_typed(ir::Graph& graph, ir::Operation operation, const Tensors& inputs, std::vector<Facts> outputs);

/// Adds a stored leaf: a constant, state or a weight.
Tensor emit_stored(ir::Graph& graph, std::shared_ptr<Cell> cell, ir::Role role);
Tensor constant(ir::Graph& graph, Array value);

extern const OpDef constant_op;
extern const OpDef variable_op;

/// Makes a node run whenever its region does, even if nothing reads its outputs.
void keep_for_effect(ir::Node& node);

/// The root graph that the tensor belongs to.
ir::Graph& graph_of(Tensor tensor);

/// Throws, with the cause, if not even the tensor's dtype is known.
void check_operand(Tensor tensor);

/// Facts for a tensor of this type. Each unknown size gets a symbol, so that its uses are known to agree.
Facts facts_for(Type type);

/// Moves the cursor for as long as it lives.
class CursorScope {
 public:
  CursorScope(ir::Graph& graph, ir::Graph::Cursor cursor);
  /// For a rewrite: new nodes go beside `node`, and take its origin and position.
  explicit CursorScope(const ir::Node& node);
  CursorScope(const CursorScope&) = delete;
  CursorScope& operator=(const CursorScope&) = delete;
  ~CursorScope();

 private:
  ir::Graph& root_;
  ir::Graph::Cursor saved_;
};

namespace ir {

/// Collects what is emitted during its life into a new region, nested in the one at the cursor.
class RegionBuilder {
 public:
  explicit RegionBuilder(Graph& graph);
  RegionBuilder(const RegionBuilder&) = delete;
  RegionBuilder& operator=(const RegionBuilder&) = delete;
  ~RegionBuilder();

  const std::shared_ptr<Graph>& region() const { return region_; }
  RegionBuilder* enclosing() const { return outer_.builder; }

  /// The outer values used so far. Their parameters follow those added by hand, which must be added first.
  const Tensors& captured() const { return captured_; }
  /// The parameter that stands for a value from an enclosing region.
  Tensor capture(Tensor outer);
  void add_result(Tensor value);

  /// For a loop's body, the parameter that counts the iterations.
  Tensor iteration;

 private:
  Graph& outer_;
  std::shared_ptr<Graph> region_;
  Tensors captured_;
  std::unordered_map<Tensor, Tensor> parameter_for_;
  CursorScope scope_;
};

}  // namespace ir
}  // namespace regraft
