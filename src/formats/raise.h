#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>

#include "ops/builder.h"

// Raising rewrites a lowered graph in place, until it holds only a format's own ops and stored tensors. A raising may
// mix those with core ops, which are folded, merged and raised in their turn.
namespace regraft::raising {

/// An op of the format. The node's `op` and `attrs` are those to write.
extern const OpDef standard_op;

/// Adds one. Nothing is inferred, so the caller gives the types.
Tensors standard_node(ir::Graph& graph, std::string_view op, const Tensors& inputs, Attributes attrs,
                      const Types& types);

/// The producer, if it is this op of the format.
const ir::Node* raised_as(Tensor tensor, std::string_view op);

/// The dtypes that a raising handles itself. Operands of any other are widened first.
class Dtypes {
 public:
  constexpr Dtypes(std::initializer_list<DType> dtypes = {}) {
    for (const DType dtype : dtypes) bits_ |= uint64_t{1} << static_cast<int>(dtype);
  }
  constexpr Dtypes operator|(Dtypes other) const { return of_bits(bits_ | other.bits_); }
  constexpr Dtypes operator-(Dtypes other) const { return of_bits(bits_ & ~other.bits_); }
  constexpr bool contains(DType dtype) const { return (bits_ >> static_cast<int>(dtype) & 1U) != 0; }
  constexpr bool empty() const { return bits_ == 0; }

  /// For an op that gives the same bits whether or not its integers are signed, so that int64 can stand in for uint64.
  static constexpr Dtypes signless() { return of_bits(kIgnoresSign) | Dtypes{DType::int32, DType::int64}; }
  constexpr bool ignores_sign() const { return (bits_ & kIgnoresSign) != 0; }

  static constexpr Dtypes all() { return of_bits(UINT64_MAX); }

 private:
  static constexpr uint64_t kIgnoresSign = uint64_t{1} << 63;

  static constexpr Dtypes of_bits(uint64_t bits) {
    Dtypes result;
    result.bits_ = bits;
    return result;
  }

  uint64_t bits_ = 0;
};

class CoreNode;

/// What is being raised to.
struct Target {
  /// Whose kernels decide the dtypes.
  std::string_view runtime;
  /// For a row that names none.
  Dtypes dtypes;
  /// Adds an op that gives what the node gives.
  Tensor (*emit)(const CoreNode&, std::string_view op, const Tensors& inputs, Attributes attrs);

  /// The version of the format's ops, if they have one.
  int opset = 0;
  /// The lowest of those above `opset` that something needed, or 0, and the first such thing.
  int needed_opset = 0;
  std::string obstacle = {};

  void need(int lowest, const std::function<std::string()>& why);
};

/// A core node as its raising sees it.
class CoreNode : public OpArgs {
 public:
  CoreNode(const ir::Node& node, Target& target) : OpArgs(node.inputs(), node.params), node_(node), target_(target) {}

  const ir::Node& node() const { return node_; }
  ir::Graph& graph() const { return node_.graph().root(); }
  /// Of an output.
  const Type& type(size_t output = 0) const { return node_.output(output)->type(); }
  /// Of the first input.
  DType dtype() const { return input(0).dtype(); }

  int opset() const { return target_.opset; }
  /// Notes that the result is only valid from this opset on.
  void need(int opset, std::string_view what) const;

  /// An op of the format that gives what this node gives.
  Tensor as(std::string_view op, const Tensors& operands, Attributes attrs = {}) const {
    return target_.emit(*this, op, operands, std::move(attrs));
  }

 private:
  const ir::Node& node_;
  Target& target_;
};

/// The name of an op that takes the same inputs, or a function from a CoreNode to its one output or to all of them.
class RaiseFunction {
 public:
  constexpr RaiseFunction(const char* op) : op_(op) {}
  template <std::convertible_to<Tensor (*)(const CoreNode&)> F>
  constexpr RaiseFunction(F function) : one_(function) {}
  template <std::convertible_to<Tensors (*)(const CoreNode&)> F>
  constexpr RaiseFunction(F function) : many_(function) {}

  /// Gives nothing if the function declines, by returning null.
  Tensors operator()(const CoreNode& node) const;

 private:
  const char* op_ = nullptr;
  Tensor (*one_)(const CoreNode&) = nullptr;
  Tensors (*many_)(const CoreNode&) = nullptr;
};

/// How one core op is written. A composite's row may decline, and it needs none: it is then decomposed.
struct Raising {
  const OpDef* op;
  RaiseFunction raise;
  Dtypes dtypes = {};
};

using Raisings = std::span<const Raising>;

/// Applies some families of rows. Its methods are rewrites for `simplify`.
class Raiser {
 public:
  Raiser(Target& target, std::initializer_list<Raisings> families);

  bool covers(const ir::Node& node) const { return rows_.contains(node.def); }
  /// By the op's row, or else by its decomposition.
  Tensors operator()(const ir::Node& node) const;
  /// For rows that make one op of several, keyed by the last: by the first that takes the dtype and does not decline.
  Tensors fuse(const ir::Node& node) const;

 private:
  Dtypes dtypes_of(const Raising& row) const { return row.dtypes.empty() ? target_.dtypes : row.dtypes; }
  Tensors in_wider_dtype(const CoreNode& n, Dtypes dtypes) const;

  Target& target_;
  std::unordered_map<const OpDef*, std::vector<const Raising*>> rows_;
};

/// A run has one key, but each node that stands for it would draw its own. So regions capture this one.
void share_run_key(ir::Graph& graph, Tensor key);

// Raisings in core ops alone, for the ops that no format has.

Tensor raise_mix(const CoreNode& n);
Tensor raise_ravel_index(const CoreNode& n);
/// For a format without an op that takes along an axis.
Tensor take_by_offsets(const CoreNode& n);
/// The row-major offsets in `x` of the elements that the indices pick along an axis.
Tensor offsets_along(Tensor x, Tensor indices, int axis);

// Small steps that many raisings take.

Tensor vector_of(ir::Graph& graph, const Shape& numbers);
/// The elements of an integer tensor, if they are known.
std::optional<Shape> known_integers(Tensor x);
/// Whether every element of an integer tensor is certain to be at least zero.
bool is_nonnegative(Tensor x);
/// Positions along an axis of `size`, counted from its start even where they were counted from its end.
Tensor from_start(Tensor positions, Tensor size);
/// Zeros with the dtype of `like`.
Tensor zeros(const ops::Sizes& shape, Tensor like);
/// A vector with an entry for each axis of `x`, which is `value` on one of them and zero on the others.
Tensor on_axis(Tensor x, int64_t axis, const ops::Operand& value);
/// The shape of `x` with other sizes in place of one axis.
Tensor shape_with(Tensor x, int64_t axis, const ops::Operand& sizes);

}  // namespace regraft::raising
