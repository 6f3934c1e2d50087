#pragma once

#include "ops/builder.h"

// Structured control flow. Its derivatives are in transform/.
namespace regraft::ops {

/// Inputs: a scalar boolean, then the captures. Both regions, "then" and "else", take the captures.
extern const OpDef if_op;

/// Position 0 is special, and the loop variables follow it in the same order everywhere:
///   inputs:     whether to start, the variables, the captures
///   parameters: the iteration number,  the variables, the captures
///   results:    whether to go on, the variables
///   outputs:    the iterations made,   the variables
extern const OpDef while_op;

/// Raises its Failure when it is reached. Its outputs only stand in for values of their types.
extern const OpDef fail_op;

struct Failure {
  Error::Kind kind;
  std::string message;
  bool operator==(const Failure&) const = default;
  Attributes describe() const { return {{"message", message}}; }
};

/// While lowering, `cond` builds only the branch that a known predicate picks, and a branch that is ill-typed for the
/// shapes at hand becomes an error at run time. Branches of different rank are an Error of the kind `needs_constant`.

struct Iteration {
  Tensor go_on;
  Tensors variables;
};

struct Looped {
  Tensor iterations;
  Tensors variables;
};

/// Runs `body(iteration, variables)` if `start` holds, and again while it says to go on. `iteration` is an int64 scalar
/// from 0. The body is built again whenever a variable's type has to widen. Variables may be lists; their values are
/// never known inside the body, so pass an invariant by using it directly.
Looped loop(Tensor start, const Tensors& initial, const std::function<Iteration(Tensor, const Tensors&)>& body);

/// A loop of `count` iterations.
Tensors repeat(Tensor count, const Tensors& initial, const std::function<Tensors(Tensor, const Tensors&)>& body);

/// Gives `x`, but the run fails with `message` unless the scalar `condition` holds; at once, if it is known not to.
Tensor require(Tensor x, Tensor condition, const std::string& message);

/// The number of loop variables of a While.
size_t variable_count(const ir::Node& loop);

/// Adds a variable to a While in place. `update` builds its next value from its parameter, inside the body.
/// Returns its final value.
Tensor add_loop_variable(ir::Node& loop, Tensor initial, const Type& type, const std::function<Tensor(Tensor)>& update);

}  // namespace regraft::ops
