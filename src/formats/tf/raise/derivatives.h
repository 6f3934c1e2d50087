#pragma once

#include <memory>

#include "formats/tf/raise/raise.h"

// Derivatives that are not those of the forward ops, in the forms that TensorFlow has for them.
namespace regraft::tf {

/// What `tf.custom_gradient` records. Inputs: the values, which are also the outputs, then those that get a gradient,
/// then those that the rule reads.
extern const OpDef traced_gradient_op;

struct TracedGradient {
  /// Already raised. From the gradients of the values, and what it reads, to the gradients that it gives.
  std::shared_ptr<const ir::Graph> rule;
  bool operator==(const TracedGradient&) const = default;
  static Attributes describe() { return {}; }
};

// Rewrites, for before `simplify` drops these nodes.

Tensors raise_stop_gradient(const ir::Node& node);
/// That, and custom and straight-through gradients, which only a SavedModel's objects can hold.
Tensors raise_gradient_rule(const ir::Node& node);

}  // namespace regraft::tf
