#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "ir/op.h"

// What the layers above plug into a graph.
namespace regraft {

namespace ir {
class Graph;
}

struct TrainingMode;
// In ir/queries.h.
enum class NodeKind : uint8_t;
struct LinearLayer;
struct BatchNormLayer;

/// Lowering in progress, as one node sees it.
class Lowerer {
 public:
  virtual ~Lowerer() = default;

  /// The graph being built, for `constant` and other ops without operands.
  virtual ir::Graph& graph() const = 0;

  /// Lowers a region's nodes at the current position, with `arguments` for its parameters, and returns its results.
  /// Call it directly to inline a function, or inside the callbacks of `branch` and `loop`.
  virtual Tensors inline_region(const ir::Graph& region, const Tensors& arguments) = 0;

  /// What became of a tensor that the node is computed from, and that lies in the same graph or region.
  virtual Tensor lowered(Tensor earlier) const = 0;

  /// Whether the node is to act as in training: RunOptions::training, except inside one that `has_own_mode`.
  virtual bool training() const = 0;
  /// What the run trains; see ops/training.h. Null unless it is in training mode.
  virtual const TrainingMode* mode() const = 0;
  /// Reports something that training needs and the file does not hold.
  virtual void note(const std::string& text) = 0;
};

/// The meaning of the nodes that came from one file.
class Dialect {
 public:
  virtual ~Dialect() = default;

  /// "onnx", "tf" or "keras".
  virtual std::string_view name() const = 0;
  /// The file's path, for messages.
  virtual const std::string& file() const = 0;

  /// Builds core ops that compute the node's outputs. The caller adds the file, node and op to any error.
  /// An omitted input is null, and so may be an output that nothing reads.
  virtual Tensors lower(const ir::Node& node, const Tensors& inputs, Lowerer& lowerer) const = 0;

  /// Why the node has no lowering, or nothing if it has one. The caller looks inside regions.
  virtual std::optional<std::string> obstacle(const ir::Node& node) const = 0;

  /// False for an input that is only read for its shape, its dtype or as a setting. In doubt, true.
  virtual bool differentiable(const ir::Node& node, size_t input) const = 0;

  /// Whether a gradient passes through this input though it is no float, as it does in fake quantisation.
  virtual bool passes_straight_through(const ir::Node& /*node*/, size_t /*input*/) const { return false; }

  /// Whether the node's regions spell out what they do in training, so that the mode of a run must not change them.
  virtual bool has_own_mode(const ir::Node& /*node*/) const { return false; }

  /// Rewrites a private copy of the graph into acyclic data flow, before it is lowered. Called once for each dialect
  /// name. Nodes that take over a tensor's place take over its `source` too.
  virtual void restructure(ir::Graph& /*snapshot*/) const {}

  /// Updates names held in attributes, after a copy of the node was put under `prefix` (which ends with a slash).
  virtual void rescope(ir::Node& /*node*/, const std::string& /*prefix*/) const {}

  // What a node is, in terms that all formats share. By default it is nothing that edits know of.

  virtual NodeKind kind_of(const ir::Node& node) const;
  /// These two are asked only about a node whose second input and first output have known ranks.
  virtual std::optional<LinearLayer> as_linear(const ir::Node& node) const;
  virtual std::optional<BatchNormLayer> as_batch_norm(const ir::Node& node) const;
  /// How many of the first inputs are variables or lists that the node changes in place.
  virtual size_t updated_inputs(const ir::Node& /*node*/) const { return 0; }

  // What edits must respect.

  /// Converts the attributes that a user gives a node to the format's types. Throws if it cannot take any.
  virtual void adapt_attributes(const ir::Node& /*node*/, Attributes& /*attrs*/) const {}
  /// Updates shapes held in attributes, after those of the node's outputs have changed.
  virtual void restate_shapes(ir::Node& /*node*/) const {}
  /// Whether a file knows a tensor only by the name of its node.
  virtual bool names_tensors_by_node() const { return false; }
};

/// The parts of the compiler that building a graph relies on.
class Evaluator {
 public:
  virtual ~Evaluator() = default;

  /// Runs one op on known inputs. Returns nothing if it has no kernel for them.
  virtual std::vector<Array> evaluate(const OpDef& op, const Params& params, std::span<const Facts* const> inputs,
                                      const Types& outputs) const = 0;

  /// Builds an op on complex operands from real ops, or gives null if the node is to be added as it is.
  /// Throws for an op that has no complex form.
  virtual Tensor expand_complex(const OpDef& op, const Tensors& inputs, const Params& params) const = 0;

  /// Sets the facts of every tensor of a source graph, by lowering it.
  virtual void infer_facts(ir::Graph& graph) const = 0;
};

}  // namespace regraft
