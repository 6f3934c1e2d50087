#pragma once

#include "formats/tf/raise/standard.h"

namespace regraft::tf {

inline constexpr Dtypes kNumbers = Dtypes::all() - Dtypes{DType::boolean};
/// A uint64 wraps around as an int64.
inline constexpr Dtypes kSigned = kNumbers - Dtypes{DType::uint8, DType::uint16, DType::uint32, DType::uint64};
/// Also for sums, which TensorFlow would round at every step.
inline constexpr Dtypes kWide = kSigned - Dtypes{DType::int8, DType::int16, DType::float16, DType::bfloat16};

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
Raisings list_raisings();

/// Rewrites each `list_splice` into the list ops that have rows.
void expand_splices(ir::Graph& lowered);

/// CoreNode::as for an elementwise op, which broadcasts its operands to the shape of the node's output.
Tensor broadcasting(const CoreNode& n, std::string_view op, Tensors inputs);

}  // namespace regraft::tf
