#pragma once

#include <span>
#include <string_view>
#include <variant>

#include "formats/tf/raise/standard.h"

namespace regraft::tf {

/// The dtypes of its first operand that a raising is given. The others are cast to one of these, and back.
enum class Kernels : uint8_t {
  all,
  /// All but bool.
  numbers,
  /// Floats and signed integers. A uint64 wraps around as an int64.
  with_sign,
  /// As `with_sign`, but of 32 or 64 bits. Also for sums, which TensorFlow would round at every step.
  wide,
};

/// How one core op is written in TensorFlow's ops.
struct Raising {
  const OpDef* op;
  /// The name of an op with the same operands, or a function that builds the outputs from standard ops and simpler
  /// core ops. For a composite the function may give nothing, which asks for the decomposition.
  std::variant<std::string_view, Tensor (*)(const ir::Node&), Tensors (*)(const ir::Node&)> how;
  Kernels kernels = Kernels::all;
};

using Raisings = std::span<const Raising>;

// These wrap TensorFlow's op in transposes, so they come before the layout pass, which cancels those.

Raisings convolution_raisings();
Raisings pooling_raisings();
Raisings composite_raisings();

/// Straight after it, while the arithmetic can still be read: a rewrite for images whose channels are last by then.
Tensors fuse_batch_normalization(const ir::Node& node);

// These come after it, because it has to see through them.

Raisings elementwise_raisings();
Raisings complex_raisings();
Raisings movement_raisings();
Raisings indexing_raisings();
Raisings reduction_raisings();

/// An op of TensorFlow's that broadcasts its operands to the shape of the node's output.
Tensor broadcasting(const ir::Node& node, std::string op, Tensors inputs);

/// Whether every element is certain to be zero.
bool is_zeros(Tensor x);

}  // namespace regraft::tf
