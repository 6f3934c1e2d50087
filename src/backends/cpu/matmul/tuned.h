#pragma once

#include "backends/cpu/epilogue.h"
#include "backends/cpu/matmul/encoding.h"
#include "nn/quantization.h"
#include "ops/matmul.h"

// The back end's own forms of a float32 matmul.
namespace regraft::cpu {

/// (start, a, b), and then the scale and the zero point of a and of b, as far as they have them, and the
/// operands of the epilogue. `start` is a scalar that stands for zeros, one row, or as large as the result. An operand
/// may be of 16-bit floats.
extern const OpDef tuned_matmul_op;
/// (b) with Matmul.
extern const OpDef pack_panels_op;

struct TunedMatmul {
  /// An operand that comes in another form than a tensor of floats.
  struct Form {
    /// What it stands for. Empty for an ordinary operand.
    Shape shape = {};
    Encoding encoding = {};
    bool operator==(const Form&) const = default;
  };

  ops::Matmul how;
  Form a = {};
  Form b = {};
  /// Whether b comes from `pack_panels_op`.
  bool is_packed = false;
  bool may_use_bfloat16 = false;
  /// As b's QuantizedLayout says.
  bool allows_fixed_point = false;
  /// Only a nonlinearity, since what is added is `start`.
  Epilogue epilogue = {};

  bool operator==(const TunedMatmul&) const = default;
  Attributes describe() const;
};

/// The pass that lets matmuls read 16-bit and quantised operands as they are stored, and act on the mark of precision.
void absorb_into_matmuls(ir::Graph& graph);

/// The pass that keeps a packed copy of weights which few rows share, if all of those are small together.
void pack_small_weights(ir::Graph& graph);

/// How the operands of a `dequantize_op` are read. The last two may be null.
Encoding encoding_of(const ops::QuantizedLayout& layout, const Type& levels, const Type* scale, const Type* zero_point);

}  // namespace regraft::cpu
