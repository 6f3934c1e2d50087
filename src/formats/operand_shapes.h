#pragma once

#include <string_view>

#include "regraft/tensor.h"

// Lowerings are written in ops that broadcast. Where the file's op does not, this refuses what they would let pass.
namespace regraft::ops {

/// Checks the sizes of an op's operands that must agree. Each operand has a pattern, and commas part them.
///
///   a     a size, which must be the same wherever this letter stands
///   a?    that size, or 1
///   _     any size
///   ~     any number of any sizes
///   *     any number of sizes, which must be the same wherever there are as many
///   ^     sizes that broadcast to those of `*`
///   |     parts patterns for different ranks
///
/// An operand that is omitted, or whose rank no pattern fits, is left to the lowering.
void check_shapes(std::string_view patterns, const Tensors& operands);

}  // namespace regraft::ops
