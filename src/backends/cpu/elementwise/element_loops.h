#pragma once

#include <cstdint>

#include "ir/op.h"

// The innermost loops of elementwise ops. Broadcasting, tiling and threads are left to elementwise.cpp.
namespace regraft::cpu {

/// Computes `count` consecutive elements. The result may be the memory of an operand of its own dtype.
using ElementLoop = void (*)(void* result, const void* const* operands, int64_t count);

/// The same for a binary op on a tile, if one operand has a single element for each row.
using RowLoop = void (*)(void* result, const void* const* operands, int64_t rows, int64_t columns);

/// where(a < b, x, y) and where(a <= b, x, y) on float32 or float64, which need no mask in memory.
extern const OpDef select_less_op, select_less_equal_op;
/// Activations of float32 in one loop each, which an epilogue can then run.
extern const OpDef silu_op, hard_swish_op, gelu_erf_op, gelu_tanh_op;
/// (x, scale, zero point, lowest level) in float32: to one of 256 levels, and back. NaN becomes level 0, as in a cast.
extern const OpDef requantize_op;

/// A loop in the best instruction set of this processor, or null if the op has none for this dtype.
ElementLoop vector_loop(const OpDef& op, DType dtype);
/// The same for a cast.
ElementLoop cast_loop(DType from, DType to);
/// The same for an op whose operand `side` is the single one.
RowLoop row_loop(const OpDef& op, DType dtype, size_t side);

/// Whether an elementwise op costs less per element than a trip to memory.
bool is_cheap(const OpDef& op);

/// A plain loop for any op but a cast. `dtype` is that of the last operand.
ElementLoop scalar_loop(const OpDef& op, DType dtype);

}  // namespace regraft::cpu
