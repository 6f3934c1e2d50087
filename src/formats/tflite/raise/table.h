#pragma once

#include "formats/raise.h"
#include "formats/tflite/raise/raised.h"
#include "nn/all.h"

namespace regraft::tflite {

using namespace raising;

inline constexpr Dtypes kFloat{DType::float32};
inline constexpr Dtypes kWords{DType::float32, DType::int32};
inline constexpr Dtypes kNumbers{DType::float32, DType::int32, DType::int64};
/// What the ops that only move elements take.
inline constexpr Dtypes kMovable = kNumbers | Dtypes{DType::boolean};

/// The runtime's default delegate takes on some ops of more axes than this, and then fails.
inline constexpr int kMostDelegatedAxes = 6;

/// Adds an operator with one output.
inline Tensor builtin(std::string_view op, const Tensors& inputs, const Type& output, Attributes options = {}) {
  return standard_node(graph_of(inputs[0]), op, inputs, std::move(options), {output})[0];
}

/// Sizes and axes are int32.
inline Tensor narrow(Tensor like, const ops::Operand& integers) {
  return ops::to_tensor(graph_of(like), integers, DType::int32);
}
inline Tensor narrow(Tensor integers) { return narrow(integers, integers); }

/// An elementwise op, with the type that its operands broadcast to.
Tensor broadcasting(std::string_view op, Tensors inputs, const Type& output, Attributes options = {});

/// Applies an op on axis 1 of three to any axis, for a tensor of more axes than that op takes.
Tensor along_one_axis(Tensor x, int64_t axis, const std::function<Tensor(Tensor)>& op);

/// These wrap the op in transposes, so they come before the layout pass, which cancels those.
Raisings layer_raisings();
/// With those, for what nn/qdq.h has.
Raisings precision_raisings();
/// Straight after it, while the arithmetic can still be read.
Raisings fusions();

Raisings array_raisings();
Raisings math_raisings();

}  // namespace regraft::tflite
