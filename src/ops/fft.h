#pragma once

#include "ops/builder.h"

namespace regraft::ops {

/// The discrete Fourier transform along the last axis, unscaled, from (real, imaginary) to (real, imaginary).
/// Given a real part alone, it leaves out the frequencies that mirror others. nn/fft.h has the other forms.
extern const OpDef fft_op;
/// (real, imaginary, length): the transpose of the transform of a real signal of that length.
extern const OpDef rfft_transpose_op;

/// Exchanging the parts, before and after, changes the sign of the exponent.
Tensors fft_parts(const Tensors& parts, bool inverse = false);

/// Crops an axis, or pads its end with zeros.
Tensor with_length(Tensor x, int64_t axis, const Operand& length);

}  // namespace regraft::ops
