#pragma once

#include "ops/builder.h"

// Complex numbers. While a graph is lowered, an op on them becomes real ops on their parts, so that derivative rules,
// passes, kernels and writers need know only these three ops. Structural ops carry complex values as they are.
namespace regraft::ops {

extern const OpDef complex_op;  // (real, imaginary); of one shape once lowered
extern const OpDef real_op, imag_op;

/// Whether the op is left with its complex operand, and so needs a kernel for it.
bool takes_complex(const OpDef& op);

/// See Evaluator::expand_complex.
Tensor expand_complex(const OpDef& op, const Tensors& inputs, const Params& params);

/// For a linear function: `function(inputs)`, or if some are complex, its results for each of the parts, joined.
Tensor on_each_part(const Tensors& inputs, const std::function<Tensor(const Tensors&)>& function);

/// For simplification: the part of a `complex`, or the whole of a `real` and an `imag`. Null if the node is neither.
Tensor cancel_complex(const ir::Node& node);

/// (real, imaginary) along a new last axis, and back.
Tensor view_as_real(Tensor z);
Tensor view_as_complex(Tensor pairs);

}  // namespace regraft::ops
