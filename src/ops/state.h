#pragma once

#include "ops/builder.h"

// What differs from one run to the next: variables and random numbers.
namespace regraft::ops {

/// In a user's graph: (variable, value). Once lowered: (value), with the variable's cell on the node.
extern const OpDef assign_op;
/// An int64 scalar that the runtime makes from the seed and the number of the run.
extern const OpDef run_key_op;
/// Elementwise: hashes two int64 values into one.
extern const OpDef mix_op;

/// A node that, when it is run, stores `value` in the variable at the end of the run. Not allowed inside a region.
ir::Node& emit_assign(Tensor variable, Tensor value);

/// Uniform in [0, 1). The numbers are a function of the run, the node and the iterations of the loops around it, so
/// computing them again for a gradient gives the same ones. With `seed`, a file's own, nodes that share it agree.
Tensor random_uniform(ir::Graph& graph, const Sizes& shape, DType dtype, std::optional<int64_t> seed = {});
/// With mean 0 and variance 1.
Tensor random_normal(ir::Graph& graph, const Sizes& shape, DType dtype, std::optional<int64_t> seed = {});

// The parts of those two, for other distributions and for keys that a model makes itself. A key is an int64 scalar.

Tensor random_key(ir::Graph& graph, std::optional<int64_t> seed);
Tensor mix(const Operand& a, const Operand& b);
/// Each element is 64 random bits, as an int64.
Tensor bits_from(Tensor key, Tensor shape);
Tensor uniform_from(Tensor key, Tensor shape, DType dtype);
Tensor normal_from(Tensor key, Tensor shape, DType dtype);

}  // namespace regraft::ops
