#pragma once

#include <span>
#include <string_view>

#include "regraft/tensor.h"

// Lowerings are written in ops that broadcast. Where the file's op does not, this refuses what they would let pass.
namespace regraft::ops {

/// Which sizes of an op's operands must agree. Each operand has a pattern, and commas part them.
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
struct OperandShapes {
  std::string_view op;
  std::string_view patterns;
};

void check_shapes(std::string_view patterns, const Tensors& operands);
/// By the row that the op has in `table`, if it has one.
void check_shapes(std::span<const OperandShapes> table, std::string_view op, const Tensors& operands);

}  // namespace regraft::ops
