#pragma once

#include "ops/builder.h"

namespace regraft::ops {

/// Both operands have rank 2 or more, and their leading axes broadcast.
extern const OpDef matmul_op;

/// Whether an operand's last two axes are swapped first.
struct Matmul {
  bool transpose_a = false;
  bool transpose_b = false;
  bool operator==(const Matmul&) const = default;
  Attributes describe() const { return {{"transpose_a", transpose_a}, {"transpose_b", transpose_b}}; }
};

Tensor matrix_product(Tensor a, Tensor b, Matmul how);

}  // namespace regraft::ops
